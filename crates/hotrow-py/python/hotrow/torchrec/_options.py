"""The arguments that hotrow adds to a sharder, and where they put a shard's rows."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hotrow.torch import EmbeddingLocation
from hotrow.torch._gradients import LossScale
from hotrow.torch._settings import KeyRules, cached_row_bytes, row_bytes

# The compute kernels that hotrow serves.
LOCATIONS = {
    "fused": EmbeddingLocation.DEVICE,
    "fused_uvm": EmbeddingLocation.MANAGED,
    "fused_uvm_caching": EmbeddingLocation.MANAGED_CACHING,
}
# By default, the most that a disk table adds to each cache. A model may have dozens of such tables.
DISK_CACHE_BYTES = 256 << 20
# On the CPU, TorchRec's planner has only the kernel `fused`. With a `storage_dir`, a larger shard than this goes on disk.
MOST_RESIDENT_BYTES = 1 << 30


class Shape(NamedTuple):
    """What decides the size of a shard."""

    rows: int
    width: int
    precision: str
    optimizer: str
    # How much of its table it is.
    share: float


class Home(NamedTuple):
    """Where a shard lives, and what it adds to the caches that it shares."""

    location: EmbeddingLocation
    cache_bytes: int
    host_cache_bytes: int


@dataclass(frozen=True)
class Options:
    storage_dir: str | os.PathLike[str] | None = None
    cache_bytes: int | None = None
    host_cache_bytes: int = DISK_CACHE_BYTES
    seed: int | None = None
    backend: str | None = None
    loss_scale: LossScale = None
    # The rules of each keyed table, by its name.
    keyed: Mapping[str, KeyRules] = field(default_factory=dict)

    def rules_of(self, table: str, buckets: range, all_buckets: int) -> KeyRules | None:
        """The rules of a shard of a keyed table, which has the keys of some of its `buckets`."""
        if (rules := self.keyed.get(table)) is None:
            return None
        max_keys, expected_keys = (
            count and max(count * buckets.stop // all_buckets - count * buckets.start // all_buckets, 1)
            for count in (rules.max_keys, rules.expected_keys)
        )
        return replace(rules, max_keys=max_keys, expected_keys=expected_keys)

    def home(self, shape: Shape, kernel: str, device_type: str, load_factor: float) -> Home:
        location, stored = LOCATIONS[kernel], shape.rows * row_bytes(*shape[1:4])
        if device_type == "cpu" and location == EmbeddingLocation.DEVICE:
            is_large = self.storage_dir is not None and stored > MOST_RESIDENT_BYTES
            location = EmbeddingLocation.MANAGED_CACHING if is_large else EmbeddingLocation.HOST
        if location in (EmbeddingLocation.DEVICE, EmbeddingLocation.MANAGED):
            return Home(location, 0, 0)
        is_on_disk = self.storage_dir is not None and location == EmbeddingLocation.MANAGED_CACHING
        cache_bytes = math.ceil(load_factor * shape.rows) * cached_row_bytes(*shape[1:4])
        if self.cache_bytes is not None:
            cache_bytes = min(int(self.cache_bytes * shape.share), stored)
        elif is_on_disk:
            cache_bytes = min(cache_bytes, int(DISK_CACHE_BYTES * shape.share))
        # The L2 cache takes a little more than its rows do.
        return Home(location, cache_bytes, min(int(self.host_cache_bytes * shape.share), 2 * stored) if is_on_disk else 0)
