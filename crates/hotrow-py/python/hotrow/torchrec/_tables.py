"""`ShardTables`: the shards of one of TorchRec's groups of tables, on one rank."""

import dataclasses
import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig, ShardedEmbeddingTable
from torchrec.distributed.planner.constants import UVM_CACHING_RATIO
from torchrec.modules.embedding_configs import data_type_to_sparse_type
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from hotrow import _native
from hotrow.torch import ComputeDevice, EmbeddingBags, EmbOptimType, PoolingMode
from hotrow.torch._batch import Batch, samples_of
from hotrow.torch._keys import RULES
from hotrow.torch._rows import Part
from hotrow.torch._settings import Initial, Settings, float_type, optimizer_name, row_bytes
from hotrow.torchrec._core import ShardCore
from hotrow.torchrec._options import Options, Shape
from hotrow.torchrec._saved_keys import Buckets
from hotrow.torchrec._views import ShardRows

Initialiser = Callable[[Tensor], object]


def shard_name(table: ShardedEmbeddingTable) -> str:
    """The table's name, and which part of it the shard is."""
    (row, column), (rows, width) = table.local_metadata.shard_offsets, table.local_metadata.shard_sizes
    is_whole = (rows, width) == (table.num_embeddings, table.embedding_dim)
    return str(table.name) if is_whole else f"{table.name}[{row}:{row + rows}, {column}:{column + width}]"


def native_spread(initialise: Initialiser) -> tuple[float, bool] | None:
    """If the tables can give such weights without writing any: their spread, and whether they are normal."""
    if not isinstance(initialise, functools.partial) or initialise.args:
        return None
    given = initialise.keywords
    if initialise.func is torch.nn.init.uniform_ and given.keys() == {"a", "b"} and -given["a"] == given["b"] >= 0:
        return float(given["b"]), False
    if initialise.func is torch.nn.init.normal_ and given.keys() <= {"mean", "std"} and not given.get("mean"):
        return float(given.get("std", 1)), True
    return None


class ShardTables(EmbeddingBags):
    _core: ShardCore
    _core_type = ShardCore

    def __init__(
        self,
        group: GroupedEmbeddingConfig,
        pooling: PoolingMode,
        device: torch.device,
        options: Options,
        store: Path | None,
        initialisers: dict[str, Initialiser],
    ) -> None:
        self._shards, self._initialisers = group.embedding_tables, initialisers
        # See `_means.py`.
        self._is_divided_later = pooling.name == "SUM" and group.pooling.name == "MEAN"
        given, precision = dict(group.fused_params or {}), data_type_to_sparse_type(group.data_type)
        kind = float_type("data_type", precision), optimizer_name(given.get("optimizer", EmbOptimType.EXACT_SGD))
        # A table with fewer rows than there are ranks has empty shards. Each gets a row that no view shows.
        shapes = [Shape(max(shard.local_rows, 1), shard.local_cols, *kind, _share(shard)) for shard in self._shards]
        homes = [
            options.home(shape, shard.compute_kernel.value, device.type, _load_factor(shard))
            for shape, shard in zip(shapes, self._shards)
        ]
        if not given.get("cache_sets"):
            given["cache_bytes"] = sum(home.cache_bytes for home in homes)
        rules = [options.rules_of(shard.name, _rows_of(shard), shard.num_embeddings) for shard in self._shards]
        given |= {name: [each and getattr(each, name) for each in rules] for name in RULES}
        is_resumed = store is not None and _native.stored_optimizer(store) is not None
        super().__init__(
            [
                (None if keyed else shape.rows, shape.width, home.location, ComputeDevice[device.type.upper()])
                for keyed, shape, home in zip(rules, shapes, homes)
            ],
            [number for number, shard in enumerate(self._shards) for _ in range(shard.num_features())],
            pooling_mode=pooling,
            weights_precision=precision,
            device=device,
            table_names=[*map(shard_name, self._shards)],
            backend=options.backend,
            storage_dir=store,
            host_cache_bytes=sum(home.host_cache_bytes for home in homes),
            seed=options.seed,
            loss_scale=options.loss_scale,
            **given,
        )
        self._core.is_resumed, self._core.step_count = is_resumed, self._tables.steps()
        if is_resumed:
            # A scheduler takes the rate that it finds as its base, so the store's rate would be lowered twice.
            self.set_learning_rate(self._settings.optimizer.learning_rate)

    def _open(self, settings: Settings) -> None:
        def initial(shard: ShardedEmbeddingTable, is_keyed: bool) -> Initial:
            (row, column), spread = shard.local_metadata.shard_offsets, native_spread(self._initialisers[shard.name])
            return Initial(shard.name, 0 if is_keyed else row, column, *spread or (0.0, False))

        tables = [
            dataclasses.replace(table, initial=initial(shard, table.keys is not None))
            for table, shard in zip(settings.tables, self._shards)
        ]
        super()._open(dataclasses.replace(settings, tables=tables, is_shard=True, is_pooled_further=self._is_divided_later))

    @property
    def is_resumed(self) -> bool:
        """Whether the `storage_dir` already had these shards."""
        return self._core.is_resumed

    def initialise(self, table: str, weights: Tensor, is_as_built: bool) -> None:
        """Runs a table's `init_fn` on this rank's `weights` of it, unless they are as built and already such weights."""
        initialise, settings = self._initialisers[table], self._settings
        for keyed in (self._core.by_name[name] for name, shard in self._shard_named.items() if shard.name == table):
            if keyed.keys is not None and not is_as_built:
                raise NotImplementedError(f"hotrow does not support `reset_parameters` of the keyed table {table!r}")
        if not weights.numel() or (is_as_built and native_spread(initialise)):
            return
        needed = len(weights) * row_bytes(weights.shape[1], settings.precision, settings.optimizer.name)
        if settings.store is not None and needed > (free := shutil.disk_usage(settings.store).free):
            raise ValueError(
                f"the `init_fn` of table {table!r} would write {needed} bytes, and the disk has {free}; weights that are "
                "uniform or normal around 0, given as a `functools.partial` of `torch.nn.init`, take no space"
            )
        initialise(weights)

    def _live(self, part: Part) -> ShardRows:
        shard = self._shard_named[part.table]
        layout = torch.empty(shard.local_rows, *part.shape[1:], device="meta")
        if part.is_keyed:
            first, shape = shard.local_metadata.shard_offsets[0], tuple(layout.shape)
            part = Buckets(part.core, part.table, part.name, shape, part.dtype, first, shard.num_embeddings)
        return ShardRows.of(part, shard.local_metadata.placement.device(), layout)

    @functools.cached_property
    def _shard_named(self) -> dict[str, ShardedEmbeddingTable]:
        return dict(zip(self._core.by_name, self._shards))

    @property
    def has_cache(self) -> bool:
        return any(table.placement != "device" for table in self._settings.tables)

    def _batch_of(self, features: KeyedJaggedTensor) -> Batch:
        offsets, weights = features.offsets(), features.weights_or_none()
        is_weighted = weights is not None and weights.is_floating_point() and self.pooling_mode != PoolingMode.NONE
        samples = samples_of(offsets, len(self.feature_table_map), _sizes_by_rank(features))
        return Batch(samples, features.values(), offsets, weights if is_weighted else None)

    def prefetch_features(self, features: KeyedJaggedTensor) -> None:
        """Starts to fetch the rows of `features`, which then carries the batch's handle to `look_up_features`."""
        features.hotrow_begun = self._stepper.begin(self._batch_of(features), self.training and torch.is_grad_enabled())

    def look_up_features(self, features: KeyedJaggedTensor) -> Tensor:
        begun = vars(features).pop("hotrow_begun", None)
        output, core = self._look_up_batch(self._batch_of(features), _sizes_by_rank(features), begun), self._core
        if output.requires_grad:
            earlier_steps = core.step_count
            core.step_count += self.training
            # The update counts one step on from this number, whatever the tables have skipped.
            output.register_hook(lambda _: core.tables.set_steps(earlier_steps))
        return output

    def set_optimizer_step(self, step: int) -> None:
        super().set_optimizer_step(step)
        self._core.step_count = step

    def _prepare_state(self) -> None:
        self._core.store_step_count()
        super()._prepare_state()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        raise NotImplementedError("a rank's shards have no state of their own; use the model's `state_dict`")


def _share(shard: ShardedEmbeddingTable) -> float:
    return float(shard.local_rows * shard.local_cols / (shard.num_embeddings * shard.embedding_dim))


def _rows_of(shard: ShardedEmbeddingTable) -> range:
    return range(first := shard.local_metadata.shard_offsets[0], first + shard.local_rows)


def _load_factor(shard: ShardedEmbeddingTable) -> float:
    return float((shard.fused_params or {}).get("cache_load_factor", UVM_CACHING_RATIO))


def _sizes_by_rank(features: KeyedJaggedTensor) -> list[list[int]] | None:
    return features.stride_per_key_per_rank() if features.variable_stride_per_key() else None
