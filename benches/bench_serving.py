#!/usr/bin/env python3
"""Time serving from PyTorch, on the `serve` and `options` cases of workloads.json; docs/benchmarks.md defines them.

    bench_serving.py --device cuda|cpu --library hotrow|fbgemm|torch [--only REGEX] [--out FILE.json]
"""
import argparse
import itertools
import json
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import torch
from bench_fbgemm import ROUNDS, Row, draw_ids, keep_freed_memory, offsets_and_grad, processor

MODULES = {"fbgemm": "fbgemm_gpu.split_table_batched_embeddings_ops_inference", "hotrow": "hotrow.torch", "torch": "torch"}
PRECISIONS = {"f32": "FP32", "f16": "FP16", "int8": "INT8", "int4": "INT4"}
WARM_SECONDS = 0.5
Lookup = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def tables(case: dict, library: str, precision: str, device: str) -> Lookup:
    """Resident tables of random weights."""
    if library == "torch":
        weight = torch.rand(case["rows"], case["dim"], device=device)
        return lambda ids, offsets: torch.nn.functional.embedding_bag(ids, weight, offsets, mode="sum", include_last_offset=True)
    tbe = import_module(MODULES[library])
    location = tbe.EmbeddingLocation["DEVICE" if device == "cuda" else "HOST"]
    specs = [("", case["rows"], case["dim"], tbe.SparseType[PRECISIONS[precision]], location)] * case["tables"]
    module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device=device, output_dtype=tbe.SparseType.FP32, indices_dtype=torch.int64
    )
    module.fill_random_weights()
    return module


def measure(call: Callable[[], object], device: str, calls: int) -> dict[str, float]:
    """The median wall time of a call over ROUNDS rounds, each of which ends with one wait."""
    start, rounds = time.perf_counter(), []
    while time.perf_counter() - start < WARM_SECONDS:
        call()
    for _ in range(ROUNDS + 1):
        if device == "cuda":
            torch.cuda.synchronize()
        rounds.append(time.perf_counter())
        for _ in range(calls * (len(rounds) <= ROUNDS)):
            call()
    times = [(end - start) / calls * 1e6 for start, end in itertools.pairwise(rounds)]
    return {"wall_us": statistics.median(times), "min_us": min(times), "max_us": max(times)}


def run(name: str, case: dict, library: str, device: str, is_small: bool) -> Iterator[Row]:
    offsets = offsets_and_grad(case, device)[0]
    batches = [draw_ids(case, device) for _ in range(1000 if is_small else 8)]

    def client(module: Lookup) -> Callable[[], object]:
        turns = itertools.cycle(batches)
        return lambda: module(next(turns), offsets)

    # PyTorch's own operator has one table of floats.
    for precision in ["f32"] * (case["tables"] == 1) if library == "torch" else PRECISIONS:
        module, calls = tables(case, library, precision, device), 1000 if is_small else 40 if device == "cuda" else 4
        variant = precision if is_small else "forward" if precision == "f32" else f"forward-{precision}"
        yield f"{name}/{variant}", measure(client(module), device, calls)
        if is_small and precision == "int8":
            with ThreadPoolExecutor(2) as threads:
                each = list(threads.map(measure, [client(module), client(module)], [device] * 2, [calls] * 2))
            yield f"{name}/threaded-int8", {"wall_us": 1 / sum(1 / figures["wall_us"] for figures in each)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    parser.add_argument("--library", choices=MODULES, required=True)
    parser.add_argument("--only", default="", help="run the cases whose name matches")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    if args.device == "cpu":
        keep_freed_memory()
    torch.manual_seed(1)
    version = import_module(MODULES[args.library].partition(".")[0]).__version__
    results: dict[str, dict[str, float]] = {}
    report = {
        "peer": f"python (hotrow {version})" if args.library == "hotrow" else f"{args.library} {version}",
        "hardware": torch.cuda.get_device_name() if args.device == "cuda" else processor(),
        "results": results,
    } | ({"backend": os.environ.get("HOTROW_BACKEND") or args.device} if args.library == "hotrow" else {})
    families = json.loads(Path(__file__).with_name("workloads.json").read_text())
    for family in "serve", "options":
        for name, case in families[family].items():
            if re.search(args.only, name) and (args.device == "cuda" or case.get("cpu")):
                for label, figures in run(name, case, args.library, args.device, family == "serve"):
                    results[label] = {key: round(value, 2) for key, value in figures.items()}
                    print(f"{label:36}", *(f"{key}={value}" for key, value in results[label].items()), flush=True)
    if args.out:
        args.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
