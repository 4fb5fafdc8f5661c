"""Times RocksDB's own `db_bench` on the rows of `disk-10x`, as a peer for `cargo xtask report`."""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

CASE = "disk-10x"
VARIANTS = {"filluniquerandom": "fill", "updaterandom": "train", "readrandom": "forward"}


def find(pattern: str, text: str) -> str:
    found = re.search(pattern, text, re.MULTILINE)
    if not found:
        raise SystemExit(f"db_bench printed nothing like {pattern!r}:\n{text}")
    return found[1].strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk", type=Path, required=True, help="work in a temporary folder inside this one")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    case = json.loads(Path(__file__).with_name("workloads.json").read_text())["disk"][CASE]
    with tempfile.TemporaryDirectory(dir=args.disk) as folder:
        options = {
            "db": folder,
            "benchmarks": ",".join(VARIANTS),
            "num": case["rows"],
            "reads": case["steps"] * case["batch"],
            "key_size": 8,
            "value_size": 512,
            "compression_type": "none",
            "disable_wal": 1,
            "bloom_bits": 10,
            "cache_size": (case["cache_mib"] + case["host_cache_mib"]) << 20,
        }
        command = ["db_bench", *(f"--{name}={value}" for name, value in options.items())]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    text = done.stdout + done.stderr
    results = {}
    for benchmark, variant in VARIANTS.items():
        rate = float(find(rf"^{benchmark} *:.*?(\d+) ops/sec", text))
        results[f"{CASE}/{variant}"] = {"rows_a_second": rate, "wall_us": round(1e6 * case["batch"] / rate, 1)}
    processor = find(r"^CPU: *\d+ \* (.*)$", text)
    report = {
        "peer": "db_bench " + find(r"^RocksDB: *version (\S+)", text),
        "hardware": f"{processor}, {len(os.sched_getaffinity(0))} threads",
        "results": results,
    }
    args.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
