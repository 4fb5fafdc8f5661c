"""Tells TorchRec's planner what memory hotrow's shards take."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.planner.constants import UVM_CACHING_RATIO
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import ShardingOption, Storage
from torchrec.distributed.planner.utils import sharder_name
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type

from hotrow.torch import ComputeDevice, EmbeddingBags, EmbOptimType, MemoryUse, SparseType
from hotrow.torch._devices import backend_for
from hotrow.torch._settings import optimizer_name
from hotrow.torchrec._buckets import SHARDINGS
from hotrow.torchrec._options import LOCATIONS, Home, Options, Shape

# More than any machine has.
_NEVER_FITS = MemoryUse(2**60, 2**60)

# The prefetching pipeline holds the ids of this many batches at once.
_BATCHES_OF_IDS = 3


def _optimizer_of(table: Tensor, fused_params: dict[str, Any]) -> str:
    [kind], [arguments] = getattr(table, "_optimizer_classes", [None]), getattr(table, "_optimizer_kwargs", [{}])
    by_class = optimizer_type_to_emb_opt_type(kind) if kind and "optimizer" not in arguments else None
    return optimizer_name(by_class or (fused_params | arguments).get("optimizer", EmbOptimType.EXACT_SGD))


@functools.lru_cache(maxsize=1 << 12)
def _memory_of(
    shape: Shape, home: Home, ids: int, device: ComputeDevice, backend: str, has_store: bool, is_keyed: bool
) -> MemoryUse:
    try:
        return EmbeddingBags.memory_needed(
            [(None if is_keyed else shape.rows, shape.width, home.location, device)],
            weights_precision=SparseType(shape.precision),
            optimizer=EmbOptimType[shape.optimizer.upper()],
            cache_bytes=home.cache_bytes,
            host_cache_bytes=home.host_cache_bytes,
            storage_dir="unopened" if has_store else None,
            backend=backend,
            ids_per_batch=ids,
            expected_keys=shape.rows if is_keyed else None,
        )
    except ValueError as error:
        # Past a limit, the planner must choose another kernel or smaller shards.
        if "limit" in str(error):
            return _NEVER_FITS
        raise


def _bags_and_ids(enumerator: EmbeddingEnumerator, option: ShardingOption) -> tuple[float, float]:
    """What a step looks up in a table, on all the ranks together."""
    given = (enumerator._constraints or {}).get(option.name)
    samples = getattr(given, "batch_sizes", None) or [option.batch_size] * len(option.input_lengths)
    poolings = getattr(given, "num_poolings", None) or [1] * len(samples)
    bags = [count * each * enumerator._world_size for count, each in zip(samples, poolings)]
    return sum(bags), sum(count * length for count, length in zip(bags, option.input_lengths))


def _storage_of(enumerator: EmbeddingEnumerator, sharder: Any, option: ShardingOption, rows: int, width: int) -> Storage:
    table, device_type, fused_params = option.tensor, enumerator._compute_device, sharder.fused_params or {}
    options: Options = sharder._hotrow_options
    precision = "fp32" if table.element_size() == torch.float32.itemsize else "fp16"
    shape = Shape(max(rows, 1), width, precision, _optimizer_of(table, fused_params), rows * width / table.numel())
    load_factor = option.cache_load_factor or fused_params.get("cache_load_factor", UVM_CACHING_RATIO)
    home = options.home(shape, option.compute_kernel, device_type, load_factor)
    bags, all_ids = _bags_and_ids(enumerator, option)
    ids = math.ceil(all_ids * rows / len(table))
    # A plan for GPUs may be made on a machine that has none.
    has_gpu = device_type == "cuda" and torch.cuda.is_available()
    backend = backend_for(torch.device(device_type), options.backend) if has_gpu or device_type == "cpu" else "cpu"
    needed = _memory_of(
        shape, home, ids, ComputeDevice(has_gpu), backend, options.storage_dir is not None, option.name in options.keyed
    )
    output_bytes = math.ceil(bags if option.is_pooled else ids) * width * torch.float32.itemsize
    device_bytes = needed.device_bytes + output_bytes + _BATCHES_OF_IDS * ids * torch.int64.itemsize
    if device_type == "cpu":
        return Storage(hbm=0, ddr=device_bytes + needed.host_bytes)
    return Storage(hbm=device_bytes, ddr=needed.host_bytes)


def _our_sharder(enumerator: EmbeddingEnumerator, option: ShardingOption) -> Any:
    outer = enumerator._sharder_map[sharder_name(type(option.module[1]))]
    # The sharders for feature processors and managed collision each wrap another.
    return next((each for each in (outer, *vars(outer).values()) if hasattr(each, "_hotrow_options")), None)


def _drop_options_without_keys(enumerator: EmbeddingEnumerator, options: list[ShardingOption]) -> None:
    """Leaves a keyed table only the shardings that it can have."""

    def is_possible(option: ShardingOption) -> bool:
        is_keyed = (sharder := _our_sharder(enumerator, option)) is not None and option.name in sharder._hotrow_options.keyed
        return not is_keyed or (option.sharding_type in SHARDINGS and option.compute_kernel in LOCATIONS)

    tables = {option.fqn for option in options}
    options[:] = filter(is_possible, options)
    for table in sorted(tables - {option.fqn for option in options}):
        raise ValueError(f"table {table!r} is keyed, so its constraints must allow {' or '.join(SHARDINGS)} sharding")


def estimate_hotrows_shards() -> None:
    """Wraps the planner's estimates. TorchRec adds 4 bytes a row for FBGEMM's cache, which a sharder cannot undo."""
    populate = EmbeddingEnumerator.populate_estimates

    @functools.wraps(populate)
    def populate_with_ours(enumerator: EmbeddingEnumerator, sharding_options: list[ShardingOption]) -> None:
        _drop_options_without_keys(enumerator, sharding_options)
        populate(enumerator, sharding_options)
        for option in sharding_options:
            sharder = _our_sharder(enumerator, option)
            if sharder is not None and option.compute_kernel in LOCATIONS:
                for shard in option.shards:
                    shard.storage = _storage_of(enumerator, sharder, option, *shard.size)

    EmbeddingEnumerator.populate_estimates = populate_with_ours
