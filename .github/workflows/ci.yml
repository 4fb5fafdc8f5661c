name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup update stable
      - run: .ci/run

  timing:
    name: timing (${{ matrix.vendor }})
    # A fork's code must not run on the project's own machines.
    if: github.event_name == 'pull_request' && github.event.pull_request.head.repo.full_name == github.repository
    needs: tests
    strategy:
      # Each vendor gets its own verdict.
      fail-fast: false
      matrix:
        include:
          - { vendor: amd, backends: "hip,wgpu" }
          - { vendor: intel, backends: wgpu }
          - { vendor: nvidia, backends: "cuda,wgpu" }
    runs-on: [self-hosted, linux, "${{ matrix.vendor }}"]
    timeout-minutes: 600
    env:
      BACKENDS: ${{ matrix.backends }}
      VENDOR: ${{ matrix.vendor }}
    steps:
      - uses: actions/checkout@v5
        with:
          # The merge, and the base that it was made on.
          fetch-depth: 2
          persist-credentials: false
      - if: matrix.vendor == 'nvidia'
        run: cargo run --release --package hotrow-bench --features hip -- counts benches/counts --backend cuda
      - run: cargo xtask bench --against HEAD^1 --backend "$BACKENDS" --out verdicts.json -- --vendor "$VENDOR"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: verdicts-${{ matrix.vendor }}
          path: verdicts.json
