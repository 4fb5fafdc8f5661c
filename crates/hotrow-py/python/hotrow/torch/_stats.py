"""The statistics of a module's tables. docs/monitoring.md explains them."""

from dataclasses import dataclass
from typing import Any

from hotrow.torch._keys import KeyStats


@dataclass(frozen=True)
class CacheStats:
    """What the device's cache has done. A row counts once for each batch that uses it."""

    hits: int
    misses: int
    # Misses that the cache had no place for.
    overflows: int
    evictions: int
    write_backs: int
    bytes_fetched: int
    bytes_written_back: int

    @property
    def hit_rate(self) -> float | None:
        """Hits over hits and misses, if there were any."""
        return self.hits / (self.hits + self.misses) if self.hits or self.misses else None


@dataclass(frozen=True)
class StoreStats:
    """Where the disk tables' rows came from: the L2 cache, the disk, or the seed."""

    host_hits: int
    disk_reads: int
    fresh_rows: int


@dataclass(frozen=True)
class TableStats:
    """One table's statistics."""

    # "device", "host" or "disk".
    placement: str
    # The size of all the rows that it declares, or of a keyed table's keys, with their optimizer state.
    total_bytes: int
    cache: CacheStats
    keys: KeyStats | None


@dataclass(frozen=True)
class Stats:
    """All the statistics of a module. `dataclasses.asdict` makes them ready for JSON."""

    steps: int
    device_bytes: int
    host_bytes: int
    disk_bytes: int
    # How often a call waited for the device, and was held back for being a full pipeline ahead, in any module of the device.
    waits: int
    stalls: int
    cache: CacheStats
    store: StoreStats
    tables: dict[str, TableStats]


def stats_from(fields: Any) -> Stats:
    tables, cache, store, (steps, device_bytes, host_bytes, disk_bytes, waits, stalls) = fields
    by_name = {
        name: TableStats(placement, total_bytes, CacheStats(*own), keys and KeyStats(*keys))
        for name, placement, total_bytes, own, keys in tables
    }
    return Stats(steps, device_bytes, host_bytes, disk_bytes, waits, stalls, CacheStats(*cache), StoreStats(*store), by_name)
