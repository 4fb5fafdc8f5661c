self-hosted-runner:
  labels: [amd, intel, nvidia]
