"""The sharders."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch
from torchrec.distributed import embedding, embeddingbag
from torchrec.distributed.embedding_types import BaseEmbeddingSharder

from hotrow.torch._gradients import checked_scale
from hotrow.torch._keys import RULES, checked_rule
from hotrow.torch._settings import KeyRules, not_negative
from hotrow.torchrec._options import LOCATIONS, Options
from hotrow.torchrec._planner import estimate_hotrows_shards
from hotrow.torchrec._sharded import ShardedEmbeddingBagCollection, ShardedEmbeddingCollection

estimate_hotrows_shards()


def _checked_keyed(keyed: Any) -> dict[str, KeyRules]:
    if isinstance(keyed, str):
        raise TypeError("`keyed` must be a list of tables' names, or a dict of their rules")
    checked = {}
    for table in keyed:
        rules = (keyed[table] if isinstance(keyed, Mapping) else None) or {}
        for name in rules.keys() - {*RULES}:
            raise TypeError(f"`keyed` has `{name}` for table {table!r}, and the rules are {', '.join(RULES)}")
        checked[table] = KeyRules(**{name: checked_rule(name, value) for name, value in rules.items() if value is not None})
    return checked


class _Sharder(BaseEmbeddingSharder):
    def __init__(self, fused_params: dict[str, Any] | None = None, *arguments: Any, **options: Any) -> None:
        # hotrow's own arguments are kept from TorchRec, which would copy them and pass them to FBGEMM for its dense tables.
        fused_params, own = dict(fused_params or {}), {}
        for name in (field.name for field in dataclasses.fields(Options)):
            if name in fused_params and name in options:
                raise TypeError(f"`{name}` is given both as an argument and in `fused_params`")
            if name in fused_params or name in options:
                own[name] = (options if name in options else fused_params).pop(name)
        for name in sorted((fused_params.keys() | options.keys()) & {*RULES}):
            raise TypeError(f"give `{name}` for each table, as in `keyed={{TABLE: {{{name!r}: ...}}}}`")
        for name in "cache_bytes", "host_cache_bytes", "seed":
            if own.get(name) is None:
                own.pop(name, None)
            else:
                own[name] = not_negative(name, own[name])
        if own.get("storage_dir") is not None and not os.fspath(own["storage_dir"]):
            raise ValueError("`storage_dir` is empty")
        checked_scale(own.get("loss_scale"))
        own["keyed"] = _checked_keyed(own.get("keyed") or {})
        self._hotrow_options = Options(**own)
        self._hotrow_unmet_keyed = {*own["keyed"]}
        super().__init__(fused_params or None, *arguments, **options)

    def sharding_types(self, compute_device_type: str) -> Any:
        """The CPU gets all that a GPU does."""
        return super().sharding_types("cuda" if compute_device_type == "cpu" else compute_device_type)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        """The fused kernels, and TorchRec's own for a data-parallel table."""
        stock = super().compute_kernels(sharding_type, compute_device_type)
        return [kernel for kernel in stock if kernel in (*LOCATIONS, "dense")]


class EmbeddingBagCollectionSharder(_Sharder, embeddingbag.EmbeddingBagCollectionSharder):
    """Shards an `EmbeddingBagCollection` as TorchRec's sharder does, with hotrow's tables for its fused kernels.

    It takes that sharder's arguments. It also takes these, as keywords or in `fused_params`:

    - `storage_dir`: a folder in which each rank keeps its shards from run to run. `fused_uvm_caching` shards live on disk.
    - `cache_bytes`: the device memory for each cached table, in place of `cache_load_factor`. Its shards divide it.
    - `host_cache_bytes`: the host memory for each disk table's L2 cache. Its shards divide it.
    - `seed`: of the initial weights. The default is 0 with `storage_dir` or `keyed`, or else a draw from PyTorch's generator.
    - `keyed`: the names of the tables in which every int64 is an id, or a dict that gives each name its rules, such as
      `{"user": {"expire_after": 1000}}`. For such a table, `num_embeddings` is about how many keys it will have.
    - `backend`, `loss_scale`: as for `hotrow.torch.EmbeddingBags`.
    """

    def shard(
        self, module: Any, params: Any, env: Any, device: torch.device | None = None, module_fqn: str | None = None
    ) -> ShardedEmbeddingBagCollection:
        """Returns the sharded module. Every rank must call it."""
        order = {"sharded_module_order_overwrite": self._sharded_module_order_overwrite}
        return ShardedEmbeddingBagCollection(self, module, params, env, device, module_fqn, **order)

    @property
    def sharded_module_type(self) -> type[ShardedEmbeddingBagCollection]:
        return ShardedEmbeddingBagCollection


class EmbeddingCollectionSharder(_Sharder, embedding.EmbeddingCollectionSharder):
    """Shards an `EmbeddingCollection` as TorchRec's sharder does, with hotrow's tables for its fused kernels.

    It takes that sharder's arguments, and those that `EmbeddingBagCollectionSharder` adds.
    """

    def shard(
        self, module: Any, params: Any, env: Any, device: torch.device | None = None, module_fqn: str | None = None
    ) -> ShardedEmbeddingCollection:
        """Returns the sharded module. Every rank must call it."""
        return ShardedEmbeddingCollection(
            self, module, params, env, device, module_fqn, use_index_dedup=self._use_index_dedup
        )

    @property
    def sharded_module_type(self) -> type[ShardedEmbeddingCollection]:
        return ShardedEmbeddingCollection
