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
from hotrow.torch._batch import identity_of
from hotrow.torchrec._kernels import Kernel, PooledKernel, SequenceKernel
from hotrow.torchrec._tables import ShardTables

OpenTables = Callable[[GroupedEmbeddingConfig, PoolingMode], ShardTables]


def is_ours(group: GroupedEmbeddingConfig) -> bool:
    return bool(group.compute_kernel == EmbeddingComputeKernel.FUSED)


def _identity(features: KeyedJaggedTensor) -> list[object]:
    tensors = features.values(), features.lengths(), features.offsets(), features.weights_or_none()
    # PyTorch does not count changes to an inference tensor, so such a batch equals no other.
    return [None if each is None else object() if each.is_inference() else identity_of(each) for each in tensors]


class Lookup(BaseEmbeddingLookup):
    _emb_modules: torch.nn.ModuleList
    _feature_splits: list[int]

    def __init__(self, open_tables: OpenTables, **arguments: Any) -> None:
        self._open_tables = open_tables
        super().__init__(**arguments)
        del self._open_tables
        self.kernels = [each for each in self._emb_modules if isinstance(each, Kernel)]
        self.has_cache = any(kernel.emb_module.has_cache for kernel in self.kernels)

    def begin(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        """Prefetches a batch, and returns it with its handles."""
        # On one rank `features` is the caller's own object, which may be in the pipeline more than once.
        begun = copy.copy(features)
        identity, groups = _identity(begun), [copy.copy(group) for group in begun.split(self._feature_splits)]
        for kernel, group in zip(self._emb_modules, groups):
            if isinstance(kernel, Kernel) and kernel.emb_module.has_cache:
                kernel.emb_module.prefetch_features(group)
        # The copy keeps other tensors from getting the addresses in `identity`.
        begun.hotrow_groups = groups, identity, copy.copy(begun)
        return begun

    def forward(self, sparse_features: KeyedJaggedTensor) -> Any:
        groups, identity, _ = vars(sparse_features).pop("hotrow_groups", (None, None, None))
        # A module that wraps this one may have changed the batch since the exchange. It is then looked up afresh.
        if groups is not None and identity == _identity(sparse_features):
            sparse_features = copy.copy(sparse_features)
            sparse_features.split = lambda _: groups
        return super().forward(sparse_features)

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
        """Joins the groups' outputs. TorchRec would instead pass each kernel a shared buffer, which only FBGEMM takes."""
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
