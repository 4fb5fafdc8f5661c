"""Building a module's tables, and choosing where an `nn` table lives if its user has not said."""

import logging
from dataclasses import replace

import torch

from hotrow import _native
from hotrow.torch._lending import lend_from_host
from hotrow.torch._settings import Settings, row_bytes, stored_bytes

# A table goes on the device if it takes no more than this share of the free memory. The rest is for the model.
DEVICE_SHARE = 0.75
# A cache takes at most these shares of its table and of the free memory.
CACHE_SHARE_OF_TABLE, CACHE_SHARE_OF_FREE = 0.2, 0.25
# The largest cache that is chosen where the free memory is not known.
USUAL_CACHE_BYTES = 1 << 30

_log = logging.getLogger("hotrow")


def free_bytes(device: torch.device) -> int | None:
    """The memory that tables could take on a GPU of PyTorch's."""
    if device.type != "cuda":
        return None
    # Tables cannot use what PyTorch's allocator keeps for reuse.
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def fits(settings: Settings, free: int | None) -> bool:
    needed = stored_bytes(settings)
    return needed is not None and (free is None or needed <= DEVICE_SHARE * free)


def placed(settings: Settings, placement: str) -> Settings:
    return replace(settings, tables=[replace(table, placement=placement) for table in settings.tables])


def build(native: _native.Device, device: torch.device, backend: str, settings: Settings) -> tuple[_native.Tables, Settings]:
    """Returns the tables, and the settings with the placement that they got."""
    if not settings.is_nn:
        return _native.Tables(native, settings), settings
    free = free_bytes(device)
    if settings.chooses_placement:
        # A keyed table may outgrow a GPU, but on the CPU a cache would gain it nothing.
        is_unbounded_on_cpu = backend == "cpu" and stored_bytes(settings) is None
        settings = placed(settings, "device" if is_unbounded_on_cpu or fits(settings, free) else "host")
    try:
        return _build_nn(native, settings, free)
    except MemoryError as error:
        # Under wgpu, only an allocation shows what fits. The CPU has no other memory to turn to.
        if not settings.chooses_placement or settings.tables[0].placement != "device" or backend == "cpu":
            raise
        _log.info("a table goes in host memory, behind a cache: %s", error)
    return _build_nn(native, placed(settings, "host"), free)


def _build_nn(native: _native.Device, settings: Settings, free: int | None) -> tuple[_native.Tables, Settings]:
    [table], own = settings.tables, settings
    if own.cache_bytes is None:
        most = USUAL_CACHE_BYTES if free is None else CACHE_SHARE_OF_FREE * free
        needed, each = stored_bytes(own), row_bytes(table.width, own.precision, own.optimizer.name)
        wanted = _native.keyed_cache_bytes(each) if needed is None else CACHE_SHARE_OF_TABLE * needed
        own = replace(own, cache_bytes=int(min(wanted, most)))
    stored = None if own.store is None or own.overwrites_store else _native.stored_optimizer(own.store)
    if stored is not None and own.takes_stored_optimizer:
        optimizer = replace(own.optimizer, name=stored)
        own, settings = replace(own, optimizer=optimizer), replace(settings, optimizer=optimizer)
    tables = _native.Tables(native, own)
    if own.padding_id is not None and stored is None and table.keys is None:
        zeros = lend_from_host(torch.zeros(1, table.width, dtype=torch.float32, device="cpu"))
        _native.write_rows(tables, table.name, "weight", (own.padding_id, own.padding_id + 1), zeros)
    return tables, settings
