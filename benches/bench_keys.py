#!/usr/bin/env python3
"""Time keyed tables against numbered ones, for keys that collide and under each rule; docs/benchmarks.md has the method.

bench_keys.py [--device cuda|cpu] [--placement device|host] [--rows N] [--samples N] [--only REGEX]
"""

import argparse
import re
import time
from collections.abc import Callable
from typing import Any

import hotrow.torch as ht
import torch

TABLES, WIDTH, BAG, ALPHA = 4, 64, 10, 1.05
WARM_STEPS, STEPS, STREAM_ROUNDS = 100, 200, 5
Keys = Callable[[torch.Tensor], torch.Tensor]


def scattered(ids: torch.Tensor) -> torch.Tensor:
    return ids * (0x9E3779B97F4A7C15 - 2**64)


def variants(rows: int) -> dict[str, tuple[Keys, dict[str, Any]]]:
    """How each variant turns ids into keys, and its rules."""
    strides = {"1": 1, "2^16": 2**16, "2^32": 2**32, "2^40": 2**40, "rows": rows, "capacity": TABLES * rows}
    sized = {"expected_keys": rows}
    return {
        "numbered": (torch.clone, {}),
        "random": (scattered, sized),
        **{f"multiples of {name}": (torch.tensor(stride).mul, sized) for name, stride in strides.items()},
        "growing": (scattered, {}),
        "admit_after": (scattered, sized | {"admit_after": 3}),
        "expire_after": (scattered, sized | {"expire_after": 50}),
        "max_keys": (scattered, {"max_keys": rows // 20}),
    }


class Job:
    def __init__(self, args: argparse.Namespace, is_keyed: bool, rules: dict[str, Any]) -> None:
        self.args, is_cached = args, args.placement == "host"
        location = ht.EmbeddingLocation["MANAGED_CACHING" if is_cached else "DEVICE"]
        self.module = ht.EmbeddingBags(
            [(None if is_keyed else args.rows, WIDTH, location, ht.ComputeDevice[args.device.upper()])] * TABLES,
            optimizer=ht.EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            cache_bytes=TABLES * args.rows * 4 * WIDTH // 10 if is_cached else None,
            initial_bound=0.01,
            **rules,
        )
        self.ids = TABLES * args.samples * BAG
        self.offsets = torch.arange(0, self.ids + 1, BAG, device=args.device)
        self.gradient = torch.randn(args.samples, TABLES * WIDTH, device=args.device) * 1e-3

    def draw(self) -> torch.Tensor:
        span = (self.args.rows + 1) ** (1 - ALPHA) - 1
        ranks = (span * torch.rand(self.ids, dtype=torch.float64, device=self.args.device) + 1) ** (1 / (1 - ALPHA)) - 1
        return ranks.long().clamp(max=self.args.rows - 1)

    def mean_us(self, batches: list[torch.Tensor]) -> float:
        """A mean, so that growth and sweeps count."""
        self.module.get_uvm_cache_stats()
        start = time.perf_counter()
        for batch in batches:
            self.module(batch, self.offsets).backward(self.gradient)
        ht.synchronize()
        return (time.perf_counter() - start) / len(batches) * 1e6

    def held(self) -> str:
        use = self.module.memory_use()
        is_keyed = self.module.embedding_specs[0][0] is None
        keys = sum(self.module.key_stats(table).keys if is_keyed else self.args.rows for table in range(TABLES))
        return f"{keys:>10,} rows {use.device_bytes >> 20:6} MiB device {use.host_bytes >> 20:6} MiB host"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--placement", choices=["device", "host"], default="device")
    parser.add_argument("--rows", type=int, default=4_000_000, help="the ids of each table")
    parser.add_argument("--samples", type=int, default=16_384)
    parser.add_argument("--only", default="", help="run the variants whose name matches")
    args = parser.parse_args()
    for name, (keys, rules) in variants(args.rows).items():
        if re.search(args.only, name):
            torch.manual_seed(1)
            job = Job(args, name != "numbered", rules)
            first, later = (job.mean_us([keys(job.draw()) for _ in range(steps)]) for steps in (WARM_STEPS, STEPS))
            print(f"{name:24}{later:8.0f} us, at first {first:8.0f} {job.held()}", flush=True)
            job.module.close()
    if re.search(args.only, "stream"):
        job = Job(args, True, {"expire_after": 10})
        for number in range(STREAM_ROUNDS):
            ids = torch.arange(number * STEPS * job.ids, (number + 1) * STEPS * job.ids, device=args.device)
            print(f"{'stream':24}{job.mean_us(list(scattered(ids).split(job.ids))):8.0f} us{'':19} {job.held()}", flush=True)


if __name__ == "__main__":
    main()
