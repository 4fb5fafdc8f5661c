"""Tells TorchRec's planner what memory hotrow's shards take."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.planner import shard_estimators
from torchrec.distributed.planner.types import Storage
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type

from hotrow.torch import ComputeDevice, EmbeddingBags, EmbOptimType, MemoryUse, SparseType
from hotrow.torch._devices import backend_for
from hotrow.torch._settings import optimizer_name
from hotrow.torchrec._options import LOCATIONS, Home, Options, Shape

# More than any machine has.
_NEVER_FITS = MemoryUse(2**60, 2**60)


class _Weightless:
    """A sharder whose tables take no memory, so that TorchRec's estimate is of a batch's tensors alone."""

    def storage_usage(self, *_: object) -> dict[str, int]:
        return {}


def _optimizer_of(table: Tensor, fused_params: dict[str, Any]) -> str:
    [kind], [arguments] = getattr(table, "_optimizer_classes", [None]), getattr(table, "_optimizer_kwargs", [{}])
    by_class = optimizer_type_to_emb_opt_type(kind) if kind and "optimizer" not in arguments else None
    return optimizer_name(by_class or (fused_params | arguments).get("optimizer", EmbOptimType.EXACT_SGD))


@functools.lru_cache(maxsize=1 << 12)
def _memory_of(shape: Shape, home: Home, ids: int, device: ComputeDevice, backend: str, has_store: bool) -> MemoryUse:
    try:
        return EmbeddingBags.memory_needed(
            [(shape.rows, shape.width, home.location, device)],
            weights_precision=SparseType(shape.precision),
            optimizer=EmbOptimType[shape.optimizer.upper()],
            cache_bytes=home.cache_bytes,
            host_cache_bytes=home.host_cache_bytes,
            storage_dir="unopened" if has_store else None,
            backend=backend,
            ids_per_batch=ids,
        )
    except ValueError as error:
        # Past a limit, the planner must choose another kernel or smaller shards.
        if "limit" in str(error):
            return _NEVER_FITS
        raise


def _storage_of(options: Options, size: list[int], estimate: dict[str, Any]) -> Storage:
    (rows, width), table, device_type = size, estimate["tensor"], estimate["compute_device"]
    precision = "fp32" if table.element_size() == torch.float32.itemsize else "fp16"
    optimizer = _optimizer_of(table, estimate["sharder"].fused_params or {})
    shape = Shape(max(rows, 1), width, precision, optimizer, rows * width / table.numel())
    home = options.home(shape, estimate["compute_kernel"], device_type, estimate["caching_ratio"])
    of_one_rank = sum(map(math.prod, zip(estimate["input_lengths"], estimate["num_poolings"], estimate["batch_sizes"])))
    ids = math.ceil(of_one_rank * estimate["world_size"] * rows / len(table))
    # A plan for GPUs may be made on a machine that has none.
    has_gpu = device_type == "cuda" and torch.cuda.is_available()
    backend = backend_for(torch.device(device_type), options.backend) if has_gpu or device_type == "cpu" else "cpu"
    needed = _memory_of(shape, home, ids, ComputeDevice(has_gpu), backend, options.storage_dir is not None)
    if device_type == "cpu":
        return Storage(hbm=0, ddr=needed.device_bytes + needed.host_bytes)
    return Storage(hbm=needed.device_bytes, ddr=needed.host_bytes)


def estimate_hotrows_shards() -> None:
    """Wraps the planner's estimate. A sharder's own `storage_usage` cannot undo what that adds for FBGEMM's cache."""
    stock = shard_estimators.calculate_shard_storages

    @functools.wraps(stock)
    def estimate_storages(*positional: Any, **estimate: Any) -> Any:
        options = getattr(estimate.get("sharder"), "_hotrow_options", None)
        if options is None or estimate["compute_kernel"] not in LOCATIONS:
            return stock(*positional, **estimate)
        of_batches = stock(**estimate | {"sharder": _Weightless(), "compute_kernel": "fused"})
        return [each + _storage_of(options, size, estimate) for each, size in zip(of_batches, estimate["shard_sizes"])]

    shard_estimators.calculate_shard_storages = estimate_storages
