#!/usr/bin/env python3
"""Time the `job` cases of workloads.json from PyTorch on a GPU; docs/benchmarks.md defines them.

    bench_jobs.py --library fbgemm|hotrow [--only REGEX] [--cache SETTING ...] [--out FILE.json]

Each job runs in a process of its own, so that its peak memory and its cores are its own.
"""
import argparse
import json
import logging
import os
import re
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from bench_fbgemm import CACHE_ROUND_STEPS, CACHE_SETTINGS, CACHE_WARM_STEPS, MODULES, OPTIMIZERS, ROUNDS, by_table

SHORT_WARM_STEPS = 20
SERVED_SAMPLES, WARM_REQUESTS, TIMED_REQUESTS = 32, 30, 1000
# Wide enough that the GPU bounds a step, and not Python.
TOWER_WIDTHS = [4096, 4096, 4096, 1024, 256]
Figures = dict[str, float]
Loss = Callable[[torch.Tensor], None]


class Job:
    """One case's tables in one library."""

    def __init__(self, case: dict, library: str, setting: str) -> None:
        self.case, self.is_hotrow, self.tbe = case, library == "hotrow", import_module(MODULES[library])
        tbe, (policy, self.is_pipelined) = self.tbe, CACHE_SETTINGS[setting]
        self.rows, self.widths, self.lengths = (by_table(case, field) for field in ("rows", "dim", "bag"))
        is_cached = ["cache" in case and rows > case.get("cached_above", 0) for rows in self.rows]
        places = [tbe.EmbeddingLocation["MANAGED_CACHING" if cached else "DEVICE"] for cached in is_cached]
        # FBGEMM has no keyed tables, so it gets the easier job of numbered rows.
        is_keyed, options = case.get("keyed") and self.is_hotrow, {}
        rows = [None if is_keyed else count for count in self.rows]
        if is_keyed and "cache" in case:
            words = sum(count * (width + 1) for count, width in zip(self.rows, self.widths, strict=True))
            options["cache_bytes"] = int(case["cache"] * 4 * words)
        self.module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(*table, tbe.ComputeDevice.CUDA) for table in zip(rows, self.widths, places, strict=True)],
            optimizer=tbe.OptimType[OPTIMIZERS[case.get("optimizer", "rowwise-adagrad")]],
            pooling_mode=tbe.PoolingMode["NONE" if case.get("unpooled") else "SUM"],
            cache_load_factor=case.get("cache", 0.2),
            cache_algorithm=tbe.CacheAlgorithm[policy],
            prefetch_pipeline=self.is_pipelined,
            uvm_host_mapped=True,
            **options,
        )

    def sync(self) -> None:
        torch.cuda.synchronize()
        if self.is_hotrow:
            self.tbe.synchronize()

    def draw(self, count: int, samples: int) -> tuple[list[torch.Tensor], torch.Tensor]:
        """The ids of `count` batches, and the offsets that they share."""
        lengths, exponent = torch.tensor(self.lengths, device="cuda"), 1 - self.case["alpha"]
        tables = torch.arange(len(lengths), device="cuda").repeat_interleave(lengths * samples)
        rows = torch.tensor(self.rows, device="cuda")[tables]
        span = (rows + 1).double() ** exponent - 1
        ranks = (((span * torch.rand_like(span) + 1) ** (1 / exponent) - 1).long() for _ in range(count))
        ids = [(rank.minimum(rows - 1) * 2654435761 + tables * 40503) % rows for rank in ranks]
        return ids, torch.nn.functional.pad(lengths.repeat_interleave(samples).cumsum(0), (1, 0))

    def fixed_gradient(self) -> Loss:
        samples = self.case["batch"]
        is_unpooled = self.case.get("unpooled")
        shape = (samples * sum(self.lengths), self.widths[0]) if is_unpooled else (samples, sum(self.widths))
        gradient = torch.randn(shape, device="cuda") * 1e-3
        return lambda pooled: pooled.backward(gradient)

    def tower(self) -> Loss:
        torch.backends.cuda.matmul.allow_tf32 = True
        sizes = pairwise([sum(self.widths), *TOWER_WIDTHS])
        hidden = [layer for size in sizes for layer in (torch.nn.Linear(*size), torch.nn.ReLU())]
        model = torch.nn.Sequential(*hidden, torch.nn.Linear(TOWER_WIDTHS[-1], 1)).cuda()
        optimizer = torch.optim.Adagrad(model.parameters(), 1e-3)
        labels = torch.rand(self.case["batch"], 1, device="cuda").round()

        def loss(pooled: torch.Tensor) -> None:
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(model(pooled), labels).backward()
            optimizer.step()

        return loss

    def time(self, loss: Loss, is_ahead: bool, warm_steps: int) -> Figures:
        """The median time of a step, over ROUNDS rounds."""
        steps = warm_steps + ROUNDS * CACHE_ROUND_STEPS
        ids, offsets = self.draw(steps + 1, self.case["batch"])
        compute, side, ends = torch.cuda.current_stream(), torch.cuda.Stream(), []

        def prefetch(batch: torch.Tensor) -> None:
            if self.is_hotrow:
                self.module.prefetch(batch, offsets)
                return
            compute.wait_stream(side)
            side.wait_stream(compute)
            with torch.cuda.stream(side):
                self.module.prefetch(batch, offsets, forward_stream=compute)

        if is_ahead:
            prefetch(ids[0])
        for step in range(steps):
            if is_ahead:
                prefetch(ids[step + 1])
            loss(self.module(ids[step], offsets))
            if step + 1 >= warm_steps and (step + 1 - warm_steps) % CACHE_ROUND_STEPS == 0:
                self.sync()
                ends.append(time.perf_counter())
        compute.wait_stream(side)
        loss(self.module(ids[steps], offsets))
        rounds = [(end - start) / CACHE_ROUND_STEPS * 1e6 for start, end in pairwise(ends)]
        return {"wall_us": statistics.median(rounds), "min_us": min(rounds), "max_us": max(rounds)}

    def serve(self) -> Figures:
        """The median and the 99th percentile of the time to look up a small request and wait for it."""
        requests, offsets = self.draw(WARM_REQUESTS + TIMED_REQUESTS, SERVED_SAMPLES)
        times = []
        self.module.eval()
        self.sync()
        with torch.no_grad():
            for ids in requests:
                start = time.perf_counter()
                self.module(ids, offsets)
                torch.cuda.synchronize()
                times.append((time.perf_counter() - start) * 1e6)
        percentiles = statistics.quantiles(times[WARM_REQUESTS:], n=100)
        return {"wall_us": percentiles[49], "p99_us": percentiles[98]}

    def memory(self) -> Figures:
        """What the process holds on the device, less what PyTorch holds for anything but the tables, and its peak on
        the host. FBGEMM's tables are PyTorch's tensors, and hotrow's are not."""
        free, total = torch.cuda.mem_get_info()
        tensors = 0 if self.is_hotrow else torch.cuda.memory_allocated()
        return {
            "device_mib": (total - free - torch.cuda.memory_reserved() + tensors) / 2**20,
            "host_peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
        }


def run(case: dict, library: str, setting: str) -> dict[str, Any]:
    """Runs one job in this process. Returns the library's name, the GPU's, and the figures of each variant."""
    logging.disable(logging.WARNING)
    torch.manual_seed(1)
    torch.cuda.init()
    start = time.perf_counter()
    job = Job(case, library, setting)
    job.sync()
    build_seconds = time.perf_counter() - start
    results: dict[str, Figures] = {}
    loops = [False, True] if job.is_hotrow else [job.is_pipelined]
    for suffix, make_loss in [("", job.fixed_gradient)] + [("+tower", job.tower)] * case.get("tower", False):
        for is_ahead in loops:
            warm_steps = CACHE_WARM_STEPS if "cache" in case and not results else SHORT_WARM_STEPS
            results[("ahead" if is_ahead else "plain") + suffix] = job.time(make_loss(), is_ahead, warm_steps)
        # Only one of FBGEMM's settings can prefetch. A job that could do so may still pick another.
        if "ahead" + suffix not in results:
            results["ahead" + suffix] = results["plain" + suffix]
    results["ahead"] = results["ahead"] | job.memory() | {"build_s": build_seconds}
    # A module of FBGEMM's that is built to prefetch is not one to serve with.
    if not job.is_pipelined:
        results["lookup32"] = job.serve()
    version = import_module(MODULES[library].partition(".")[0]).__version__
    peer = f"python (hotrow {version})" if job.is_hotrow else f"fbgemm {version}"
    return {"peer": peer, "hardware": torch.cuda.get_device_name(), "results": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", choices=MODULES, required=True)
    parser.add_argument("--only", default="", help="run the jobs whose name matches, even long ones")
    parser.add_argument("--cache", nargs="+", choices=CACHE_SETTINGS, default=list(CACHE_SETTINGS))
    parser.add_argument("--cases", type=Path, default=Path(__file__).with_name("workloads.json"))
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    is_hotrow, all_cores = args.library == "hotrow", sorted(os.sched_getaffinity(0))
    results: dict[str, Figures] = {}
    for name, case in json.loads(args.cases.read_text())["job"].items():
        if not re.search(args.only, name):
            continue
        if case.get("long") and not args.only:
            print(f"{name:36} skipped: it is long; --only runs it")
            continue
        # The new process gets the cores of this one.
        os.sched_setaffinity(0, all_cores[: case.get("cores")])
        has_settings = "cache" in case and not is_hotrow
        for setting in args.cache if has_settings else ["lfu"]:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                report = process.submit(run, case, args.library, setting).result()
            for variant, figures in report["results"].items():
                label = f"{name}/{variant}" + (f"-{setting}" if has_settings else "")
                results[label] = {key: round(value, 1) for key, value in figures.items()}
                print(f"{label:36}", *(f"{key}={value}" for key, value in results[label].items()), flush=True)
            backend = {"backend": os.environ.get("HOTROW_BACKEND") or "cuda"} if is_hotrow else {}
            if args.out:
                args.out.write_text(json.dumps(report | backend | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
