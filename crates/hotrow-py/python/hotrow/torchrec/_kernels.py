"""What TorchRec calls a kernel: a group of tables with its optimizer and its parameters."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torchrec.distributed.batched_embedding_kernel import (
    BaseBatchedEmbedding,
    BaseBatchedEmbeddingBag,
    EmbeddingFusedOptimizer,
)
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from hotrow.torchrec._checkpoint import save_in_pieces
from hotrow.torchrec._tables import ShardTables
from hotrow.torchrec._views import ShardRows, Stacked


class Kernel(FusedOptimizerModule):
    def start(self, tables: ShardTables) -> None:
        self._emb_module = tables
        weights, states = tables.split_embedding_weights(), tables.get_optimizer_state()
        views = {"embedding_weights_by_table": weights, "all_optimizer_states": states}
        self._optim = _saving_in_pieces(EmbeddingFusedOptimizer(self.config, tables, self._pg, **views))
        for name in self.table_name_to_count:
            own = [view for view, shard in zip(weights, self.config.embedding_tables) if shard.name == name]
            parameter = self._param_per_table[name] = _parameter_of(name, own)
            optimizer = EmbeddingFusedOptimizer(self.config, tables, self._pg, name, parameter, **views)
            vars(parameter)["_in_backward_optimizers"] = [_saving_in_pieces(optimizer)]

    def initialise(self, is_as_built: bool) -> None:
        for name, parameter in self._param_per_table.items():
            self._emb_module.initialise(name, parameter, is_as_built)

    @property
    def emb_module(self) -> ShardTables:
        return self._emb_module

    @property
    def fused_optimizer(self) -> EmbeddingFusedOptimizer:
        return self._optim

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        return self._emb_module.look_up_features(features)

    def named_parameters(self, prefix: str = "", *_: object, **__: object) -> Iterator[tuple[str, nn.Parameter]]:
        return ((f"{prefix}.{name}.weight".removeprefix("."), each) for name, each in self._param_per_table.items())


class PooledKernel(Kernel, BaseBatchedEmbeddingBag):
    pass


class SequenceKernel(Kernel, BaseBatchedEmbedding):
    pass


def _saving_in_pieces(optimizer: EmbeddingFusedOptimizer) -> EmbeddingFusedOptimizer:
    for moments in optimizer.state.values():
        for sharded in moments.values():
            save_in_pieces(sharded)
    return optimizer


def _parameter_of(name: str, shards: list[Any]) -> nn.Parameter:
    if len({shard.shape[1] for shard in shards}) > 1:
        raise NotImplementedError(f"hotrow does not support shards of different widths on one rank, as table {name!r} has")
    filled = [shard.part for shard in shards if shard.numel()]
    view = ShardRows.of(Stacked.of(filled), shards[0].device) if filled else shards[0]
    return nn.Parameter(view, requires_grad=False)
