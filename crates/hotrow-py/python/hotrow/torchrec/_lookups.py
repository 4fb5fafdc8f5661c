"""TorchRec's lookups with hotrow's kernels, which start to fetch a batch's rows as soon as its ids have arrived."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed import embedding_sharding
from torchrec.distributed.embedding_lookup import GroupedEmbeddingsLookup, GroupedPooledEmbeddingsLookup
from torchrec.distributed.embedding_types import BaseEmbeddingLookup, EmbeddingComputeKernel, GroupedEmbeddingConfig
from torchrec.distributed.types import Awaitable, NoWait
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from hotrow.torch import PoolingMode
from hotrow.torchrec._kernels import Kernel, PooledKernel, SequenceKernel
from hotrow.torchrec._tables import ShardTables

OpenTables = Callable[[GroupedEmbeddingConfig, PoolingMode], ShardTables]


def is_ours(group: GroupedEmbeddingConfig) -> bool:
    return bool(group.compute_kernel == EmbeddingComputeKernel.FUSED)


class Lookup(BaseEmbeddingLookup):
    _emb_modules: torch.nn.ModuleList
    _feature_splits: list[int]

    def __init__(self, open_tables: OpenTables, **arguments: Any) -> None:
        self._open_tables = open_tables
        super().__init__(**arguments)
        del self._open_tables
        self.has_cache = any(isinstance(each, Kernel) and each.emb_module.has_cache for each in self._emb_modules)

    def begin(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        """Prefetches a batch, and returns it with its handles."""
        # On one rank `features` is the caller's own object, which may be in the pipeline more than once.
        groups = [copy.copy(group) for group in features.split(self._feature_splits)]
        for kernel, group in zip(self._emb_modules, groups):
            if isinstance(kernel, Kernel) and kernel.emb_module.has_cache:
                kernel.emb_module.prefetch_features(group)
        begun = copy.copy(features)
        begun.split = lambda segments: groups if segments == self._feature_splits else features.split(segments)
        return begun

    def prefetch(self, sparse_features: KeyedJaggedTensor, forward_stream: object = None) -> None:
        """The prefetching pipeline calls this after `begin` has done the work."""


class PooledLookup(Lookup, GroupedPooledEmbeddingsLookup):
    def _create_embedding_kernel(
        self, config: GroupedEmbeddingConfig, device: Any, pg: Any, sharding_type: Any, env: Any
    ) -> Any:
        if not is_ours(config):
            return super()._create_embedding_kernel(config, device, pg, sharding_type, env)
        kernel = PooledKernel(config, pg, device, sharding_type)
        kernel.start(self._open_tables(config, kernel._pooling))
        return kernel

    def _forward_with_vbe_merging(self, features_by_group: list[KeyedJaggedTensor], device: torch.device) -> Any:
        """TorchRec's usual way has FBGEMM's kernels write into one buffer. This is its other way."""
        outputs: list[Tensor] = self._forward(features_by_group)
        return self._merge_variable_batch_embeddings(outputs, self._vbe_splits(features_by_group))


class SequenceLookup(Lookup, GroupedEmbeddingsLookup):
    def _create_embedding_kernel(self, config: GroupedEmbeddingConfig, pg: Any, device: Any, env: Any = None) -> Any:
        if not is_ours(config):
            return super()._create_embedding_kernel(config, pg, device, env)
        kernel = SequenceKernel(config, pg, device)
        kernel.start(self._open_tables(config, PoolingMode.NONE))
        return kernel


def _notice_exchanges() -> None:
    """Wraps the one function that every pipeline calls when it has started to exchange a batch's ids.

    `TrainPipelineSparseDist` calls nothing of a sharded module's between then and that batch's forward pass.
    """
    set_context = embedding_sharding._set_sharding_context_intra_a2a

    @functools.wraps(set_context)
    def set_context_and_begin(tensors_awaitables: list[Awaitable], ctx: object) -> None:
        set_context(tensors_awaitables, ctx)
        for number, lookup in enumerate(getattr(ctx, "hotrow_lookups", ())):
            if isinstance(lookup, Lookup) and lookup.has_cache:
                tensors_awaitables[number] = NoWait(lookup.begin(tensors_awaitables[number].wait()))

    embedding_sharding._set_sharding_context_intra_a2a = set_context_and_begin


_notice_exchanges()
