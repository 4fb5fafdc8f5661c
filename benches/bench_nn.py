#!/usr/bin/env python3
"""Time a plain PyTorch training step with `torch.nn.Embedding` and with hotrow's; docs/benchmarks.md defines it."""

import argparse
import json
import re
from collections.abc import Callable
from itertools import cycle, product
from pathlib import Path
from typing import Any

import bench_fbgemm
import hotrow.torch
import torch
from bench_fbgemm import draw_ids, measure_backward, warm_and_measure

# Rows, width and ids.
TABLES = {"small": (200_000, 64, 12_800), "large": (10_000_000, 128, 262_144)}
OPTIMIZERS = {"adagrad": "Adagrad", "adam": "SparseAdam"}
LIBRARIES: dict[str, tuple[Any, dict[str, str]]] = {
    "torch": (torch, {}),
    "hotrow": (hotrow.torch, {}),
    "hotrow-cached": (hotrow.torch, {"placement": "host"}),
}
# The micro-batches of a step, and whether their losses go through a `GradScaler`.
LOOPS = {"plain": (1, False), "scaled-accumulating": (4, True)}
BATCHES = 64


def step_of(shape: tuple[int, int, int], optimizer_name: str, library: str, loop: str, device: str) -> Callable[[], None]:
    (rows, width, count), (package, options), (micro_batches, is_scaled) = shape, LIBRARIES[library], LOOPS[loop]
    case = {"tables": 1, "rows": rows, "batch": count // micro_batches, "bag": 1, "alpha": 1.05}
    batches = cycle([draw_ids(case, device) for _ in range(BATCHES)])
    gradient = torch.randn(count // micro_batches, width, device=device)
    table = package.nn.Embedding(rows, width, sparse=True, device=device, **options)
    optimizer = getattr(package.optim, optimizer_name)(table.parameters())
    scaler = torch.amp.GradScaler(device)

    def plain() -> None:
        optimizer.zero_grad()
        table(next(batches)).backward(gradient)
        optimizer.step()

    def scaled() -> None:
        optimizer.zero_grad()
        for _ in range(micro_batches):
            scaler.scale(table(next(batches))).backward(gradient)
        scaler.step(optimizer)
        scaler.update()

    return scaled if is_scaled else plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    parser.add_argument("--only", default="", help="run the variants whose name matches")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    torch.manual_seed(1)
    bench_fbgemm.load("hotrow")
    results = {}
    for (size, shape), (name, optimizer), loop, library in product(TABLES.items(), OPTIMIZERS.items(), LOOPS, LIBRARIES):
        if re.search(args.only, label := f"nn-{size}-{name}/{loop}-{library}"):
            figures = warm_and_measure(step_of(shape, optimizer, library, loop, args.device), args.device, measure_backward)
            results[label] = {key: round(value, 1) for key, value in figures.items()}
            print(f"{label:52}", *(f"{key}={value}" for key, value in results[label].items()), flush=True)
    if args.out:
        args.out.write_text(json.dumps({"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
