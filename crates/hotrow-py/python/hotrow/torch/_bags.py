"""`EmbeddingBags`: the public module, with FBGEMM's arguments and methods."""

import itertools
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from hotrow import _native
from hotrow.torch import _settings
from hotrow.torch._batch import Batch, rank_by_rank, samples_of
from hotrow.torch._chunks import CHUNK_ROWS, Chunks, chunks_of
from hotrow.torch._core import Core
from hotrow.torch._devices import device_and_backend, open_device
from hotrow.torch._enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    EmbOptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from hotrow.torch._gradients import LossScale, checked_scale
from hotrow.torch._keys import RULES, KeyStats, PerTable, keys_of, stats_of, with_rules
from hotrow.torch._lending import uncompiled
from hotrow.torch._live import LiveRows
from hotrow.torch._module import MemoryUse
from hotrow.torch._persistence import PersistentModule
from hotrow.torch._rows import Ids, Part, parts_of, pieces_of
from hotrow.torch._settings import (
    DTYPES,
    MOMENTS,
    OptimizerSettings,
    Settings,
    Spec,
    choice,
    float_type,
    not_negative,
    refuse_unsupported,
)
from hotrow.torch._step import Begun


class EmbeddingBags(PersistentModule):
    """Embedding tables that are looked up together, with the optimizer fused into the backward pass.

    An optimizer from `hotrow.torch.optim` can take the fused one's place.

    It takes the arguments of FBGEMM's `SplitTableBatchedEmbeddingBagsCodegen`. One that hotrow does not support raises
    `NotImplementedError`, and docs/fbgemm.md lists the differences. `embedding_specs` has a tuple (rows, width,
    `EmbeddingLocation`, `ComputeDevice`) for each table, and `feature_table_map` gives the table of each feature. A table
    with `None` for its rows is keyed: every int64 is an id with a row of its own, and docs/keys.md describes it. hotrow adds
    these arguments:

    - `backend`: "cpu", "wgpu", "cuda" or "hip". The default is `HOTROW_BACKEND`, or else follows the tensors' device.
    - `cache_bytes`: the most device memory for cached rows and their state, in place of `cache_load_factor`.
    - `storage_dir`: a folder (the store) that keeps all the tables from run to run. With it, `MANAGED_CACHING` tables
      live on disk.
    - `host_cache_bytes`: the most host memory for the rows of disk tables.
    - `initial_bound`, `seed`: weights start uniform between minus and plus the bound, and a row takes no disk space until
      it changes. Given a bound and no seed, the module draws a seed from PyTorch's generator.
    - `allow_padding`: ignore ids after the last offset, which are otherwise an error.
    - `loss_scale`: see `set_loss_scale`.
    - `admit_after`, `expire_after`, `max_keys`, `expected_keys`: one number for all the keyed tables, or a number or `None`
      for each table. A key gets its row once it has occurred `admit_after` times, and loses it after `expire_after` steps
      without training, or as the oldest of more than `max_keys`. A table starts with room for `expected_keys`.

    A method that "waits" blocks until the device has run the work queued so far, and raises `ValueError` if that work had
    a bad batch. A `table` argument is a table's number or name.
    """

    _core_type = Core

    def __init__(
        self,
        embedding_specs: Sequence[Spec],
        feature_table_map: Sequence[int] | None = None,
        *,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LFU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_precision: SparseType | None = None,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        optimizer: EmbOptimType = EmbOptimType.EXACT_SGD,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = 0.0,
        learning_rate: float = 0.01,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        beta1: float = 0.9,
        beta2: float = 0.999,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: torch.device | str | int | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.FATAL,
        table_names: Sequence[str] | None = None,
        backend: str | None = None,
        cache_bytes: int | None = None,
        storage_dir: str | os.PathLike[str] | None = None,
        host_cache_bytes: int = 1 << 30,
        initial_bound: float = 0.0,
        seed: int | None = None,
        allow_padding: bool = False,
        loss_scale: LossScale = None,
        admit_after: PerTable = None,
        expire_after: PerTable = None,
        max_keys: PerTable = None,
        expected_keys: PerTable = None,
        **others: object,
    ) -> None:
        super().__init__()
        refuse_unsupported(others)
        loss_scale = checked_scale(loss_scale)
        self.embedding_specs = specs = _settings.checked_specs(embedding_specs)
        features = range(len(specs)) if feature_table_map is None else feature_table_map
        self.feature_table_map = [not_negative("feature_table_map", table) for table in features]
        if not self.feature_table_map:
            raise ValueError("`feature_table_map` is empty")
        self.pooling_mode = choice("pooling_mode", pooling_mode, PoolingMode)
        self.bounds_check_mode = choice("bounds_check_mode", bounds_check_mode, BoundsCheckMode)
        self.optimizer = choice("optimizer", optimizer, EmbOptimType)
        self.current_device, self.backend = device_and_backend(
            specs[0][3].name.lower() if device is None else device, backend
        )

        precision = float_type("weights_precision", weights_precision)
        tables = _settings.tables_of(specs, table_names, self.backend, cache_load_factor, storage_dir is not None)
        tables = with_rules(tables, dict(zip(RULES, (admit_after, expire_after, max_keys, expected_keys))))
        has_cache = any(table.placement != "device" for table in tables)
        if has_cache and cache_precision is not None and float_type("cache_precision", cache_precision) != precision:
            raise NotImplementedError("hotrow does not support a `cache_precision` other than `weights_precision`")
        rule = _settings.optimizer_of(
            optimizer, learning_rate, eps, (beta1, beta2), weight_decay, weight_decay_mode, max_norm
        )
        self._output_dtype = DTYPES[float_type("output_dtype", output_dtype)]
        settings = Settings(
            tables=tables,
            features=self.feature_table_map,
            precision=precision,
            initial_bound=initial_bound,
            pooling=self.pooling_mode.name.lower(),
            optimizer=rule,
            max_gradient=max_gradient if gradient_clipping else None,
            stochastic_rounding=bool(stochastic_rounding),
            skips_bad_ids=_settings.skips_bad_ids(self.bounds_check_mode),
            is_lru=choice("cache_algorithm", cache_algorithm, CacheAlgorithm) == CacheAlgorithm.LRU,
            cache_bytes=_settings.cache_bytes_of(tables, precision, rule, cache_bytes, cache_sets),
            host_cache_bytes=not_negative("host_cache_bytes", host_cache_bytes),
            store=None if storage_dir is None else os.fspath(storage_dir),
            seed=None if seed is None else not_negative("seed", seed),
            drawn_seed=_settings.draw_seed() if seed is None and initial_bound else None,
            allows_padding=bool(allow_padding),
        )
        self.placeholder_autograd_tensor = nn.Parameter(torch.empty(0, device=self.current_device))
        self._open(settings)
        self.set_loss_scale(loss_scale)

    def _open(self, settings: Settings) -> None:
        self._start(
            self._core_type(self.current_device, self.backend, settings), self.bounds_check_mode.name.endswith("WARNING")
        )
        self._tables.wait()
        self._widths = [settings.tables[table].width for table in settings.features]
        self._stats_when_reset = [0] * 5

    def _give_to(self, optimizer: torch.optim.Optimizer, settings: OptimizerSettings) -> None:
        super()._give_to(optimizer, settings)
        self.optimizer = EmbOptimType[settings.name.removeprefix("sparse_").upper()]

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
        total_unique_indices: int | None = None,
        **others: object,
    ) -> Tensor:
        """Looks up a batch. Unless the module is frozen, the backward pass through the result also updates the rows.

        `indices` has the ids of all the bags, feature after feature. `offsets` has the start of each bag, and then the end
        of the last one. Both are int32 or int64. `per_sample_weights` scales the row of each id, and gets a gradient of
        zero for the features where `feature_requires_grad` is 0. `total_unique_indices` is ignored.

        The result is on the device of `indices`. Its shape is [samples, sum of the features' widths], or [ids, width]
        under `PoolingMode.NONE`. With `batch_size_per_feature_per_rank`, a pooled result is flat, in the order rank,
        feature, sample.

        A bad id or offset raises `ValueError`: at once with CPU tensors, and within a few steps with GPU tensors.
        """
        refuse_unsupported(others)
        weights, wanted, per_rank = per_sample_weights, feature_requires_grad, batch_size_per_feature_per_rank
        features = len(self.feature_table_map)
        if wanted is not None and wanted.shape != (features,):
            raise ValueError(f"`feature_requires_grad` has shape {list(wanted.shape)}, and there are {features} features")
        batch = Batch(samples_of(offsets, features, per_rank), indices, offsets, weights)
        if wanted is not None and weights is not None and weights.requires_grad:
            is_wanted = wanted.to(weights.device)[batch.feature_of_each_id(offsets, features)].view(weights.shape) != 0
            batch = batch._replace(weights=torch.where(is_wanted, weights, weights.detach()))
        return self._look_up_batch(batch, per_rank)

    def _look_up_batch(self, batch: Batch, per_rank: Sequence[Sequence[int]] | None, begun: Begun | None = None) -> Tensor:
        widths = self._widths
        if self.pooling_mode == PoolingMode.NONE:
            return self._look_up(batch, (batch.indices.numel(), widths[0]), self._output_dtype, begun)
        output = self._look_up(batch, batch.pooled_shape(widths), self._output_dtype, begun)
        return output if per_rank is None else rank_by_rank(output, widths, per_rank)

    @uncompiled
    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Starts to bring a later batch's rows to the device. It changes no result, and `forward_stream` is ignored.

        `forward` uses this work only if it gets the same tensors, unchanged, and no `per_sample_weights`. At most 100
        prefetched batches may wait for their `forward`.
        """
        samples = samples_of(offsets, len(self.feature_table_map), batch_size_per_feature_per_rank)
        is_trainable = self.training and self.placeholder_autograd_tensor.requires_grad
        self._stepper.prefetch(Batch(samples, indices, offsets, None), is_trainable)

    @property
    def dims(self) -> list[int]:
        """Each table's width."""
        return [table.width for table in self._settings.tables]

    @property
    def D_offsets(self) -> Tensor:
        """The first column of each feature in a pooled result, and then the result's width."""
        return torch.tensor([0, *itertools.accumulate(self._widths)], dtype=torch.int32, device=self.current_device)

    @property
    def iter(self) -> Tensor:
        """Waits, and returns a copy of the count of steps. `set_optimizer_step` changes the count."""
        return torch.tensor([self._tables.steps()], device=self.current_device)

    def skipped_ids(self) -> int:
        """Waits, and returns how many bad ids have been skipped under `BoundsCheckMode.WARNING` or `IGNORE`."""
        return self._tables.skipped_ids()

    @property
    def table_names(self) -> list[str]:
        """The name of each table."""
        return [table.name for table in self._settings.tables]

    def keys(self, table: int | str) -> Tensor:
        """Waits, and returns the keys that have a row in a keyed table, in ascending order and on the CPU."""
        return keys_of(self._core, self._weights(table).table)

    def key_stats(self, table: int | str) -> KeyStats:
        """Waits, and returns the counts of a keyed table."""
        return stats_of(self._core, self._weights(table).table)

    def get_weights(self, table: int | str, ids: Ids | None = None) -> Tensor:
        """Waits, and returns a CPU copy of a table's newest weights: every row, or one row for each of `ids`.

        A keyed table's rows are in the order of `keys`, and a key that has no row reads zeros.
        """
        weights = self._weights(table)
        return weights.read(weights.chosen(ids))

    def iter_weights(self, table: int | str, rows: int = CHUNK_ROWS) -> Chunks:
        """Yields all the ids of a table with what `get_weights` gives for them, up to `rows` at a time."""
        part = self._weights(table)
        return chunks_of(self.keys(table) if part.is_keyed else part.shape[0], rows, lambda ids: self.get_weights(table, ids))

    def set_weights(self, table: int | str, tensor: Tensor, ids: Ids | None = None) -> None:
        """Waits, and replaces a table's weights with `tensor`: every row, or the rows of `ids`. Optimizer state is kept.

        In a keyed table the keys count as just trained, and one that has no row gets one at once.
        """
        weights = self._weights(table)
        weights.write(weights.chosen(ids), tensor)

    def lost_rows(self, table: int | str) -> list[range]:
        """Waits, and returns the ids whose rows were in damaged blocks of the store. `set_weights` restores such a row."""
        return [range(first, last + 1) for first, last in self._tables.lost_rows(self._weights(table).table)]

    def reset_lost_rows(self, table: int | str) -> None:
        """Waits, and gives each of a table's `lost_rows` its initial weights and an optimizer state of zero."""
        self._tables.reset_lost_rows(self._weights(table).table)
        self._core.changes += 1

    def split_embedding_weights(self) -> list[Tensor]:
        """Returns a view of each table's weights. It shows the newest values, and in-place changes reach the table."""
        return [self._live(self._weights(table)) for table in self._core.by_name]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """Returns views of each table's optimizer moments, which read and write the tables. The list is empty under SGD."""
        return [list(state.values()) for state in self.get_optimizer_state()]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """Returns the views of `split_optimizer_states` as a dict for each table, under `torch.optim`'s names."""
        names = [name for _, name, _ in MOMENTS[self._settings.optimizer.name]]
        return [dict(zip(names, map(self._live, parts_of(self._core, table)[1:]))) for table in self._core.by_name if names]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        """Sets every weight to a uniform draw from PyTorch's generator, between `min_val` and `max_val`."""
        for table in (table for table in self._settings.tables if table.keys is not None):
            raise NotImplementedError(
                f"table {table.name!r} is keyed, so its later keys would be left out; use `initial_bound`"
            )
        # A bad range raises here, before the write has begun.
        torch.empty(0, dtype=DTYPES[self._settings.precision], device="cpu").uniform_(min_val, max_val)
        with self._core.writing("init_embedding_weights_uniform"):
            for weights in map(self._weights, self._core.by_name):
                for rows in pieces_of(weights):
                    drawn = torch.empty(len(rows), weights.shape[1], dtype=weights.dtype, device=self.current_device)
                    weights.write(rows, drawn.uniform_(min_val, max_val))

    def reset_embedding_weight_momentum(
        self, pruned_indices: Tensor, pruned_indices_offsets: Tensor, logical_table_ids: Tensor, buffer_ids: Tensor
    ) -> None:
        """Zeroes the weights and optimizer state of pruned ids.

        `pruned_indices_offsets` cuts `pruned_indices` into slices. For each `i`, the ids in slice `buffer_ids[i]` are
        zeroed in the table of feature `logical_table_ids[i]`.
        """
        ends, resets = pruned_indices_offsets.tolist(), []
        for feature, buffer in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=True):
            if not 0 <= feature < len(self.feature_table_map):
                raise ValueError(f"`logical_table_ids` has {feature}, and there is no such feature")
            if not (0 <= buffer < len(ends) - 1 and 0 <= ends[buffer] <= ends[buffer + 1] <= len(pruned_indices)):
                raise ValueError(f"`buffer_ids` has {buffer}, and `pruned_indices_offsets` gives no such slice")
            resets.append((self._weights(self.feature_table_map[feature]), pruned_indices[ends[buffer] : ends[buffer + 1]]))
        # A bad id raises here, before any row is changed.
        for weights, ids in resets:
            weights.read(ids)
        with self._core.writing("reset_embedding_weight_momentum"):
            for weights, ids in resets:
                weights.reset(ids)

    def get_learning_rate(self) -> float:
        """Returns the learning rate that the next backward pass will use."""
        return self._tables.learning_rate(self._settings.tables[0].name)

    def set_learning_rate(self, lr: float) -> None:
        """Sets the learning rate of all the tables, for later backward passes. It does not wait."""
        self._tables.set_learning_rate(lr)

    def set_loss_scale(self, scale: LossScale) -> None:
        """Tells the module what the loss is multiplied by: a `GradScaler`, or a number (1 if the loss is not scaled).

        The backward pass divides the gradient by the scale before it updates the rows. If a scaled gradient has
        overflowed, the tables skip that step, with no error and no wait.
        """
        self._stepper.loss_scale = checked_scale(scale)

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """Sets the learning rate to `params_dict["lr"]`. Any other key raises `NotImplementedError`."""
        for name in params_dict.keys() - {"lr"}:
            raise NotImplementedError(f"hotrow does not support changing `{name}`")
        if params_dict:
            self.set_learning_rate(params_dict["lr"])

    def set_optimizer_step(self, step: int) -> None:
        """Sets the count of steps taken so far, on which Adam and stochastic rounding depend."""
        self._tables.set_steps(not_negative("step", step))

    def reset_cache_states(self) -> None:
        """Waits, writes the cache's changed rows back to host memory or disk, and empties the cache."""
        self._tables.empty_caches()

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        """Waits, and returns FBGEMM's six cache counts since the last `reset_uvm_cache_stats`, on the CPU.

        They are: batches; ids; each batch's distinct rows of cached tables; misses; misses that the cache did not keep;
        and -1, for a count that hotrow does not have.
        """
        refuse_unsupported({"use_local_cache": use_local_cache})
        return torch.tensor([now - then for now, then in zip(self._stats(), self._stats_when_reset)] + [-1], device="cpu")

    def reset_uvm_cache_stats(self) -> None:
        """Waits, and restarts the counts of `get_uvm_cache_stats` from zero."""
        self._stats_when_reset = self._stats()

    @staticmethod
    def memory_needed(*arguments: Any, ids_per_batch: int, **options: Any) -> MemoryUse:
        """Returns the memory that a module with these arguments would take, with batches of `ids_per_batch` ids.

        It allocates no table and opens no store, so it also answers for tables that would not fit.
        """
        with torch.random.fork_rng(devices=[]):
            module = _Unopened(*arguments, **options)
        device = open_device(module.current_device, module.backend, must_work=True)
        return MemoryUse(
            *_native.Tables.memory_needed(device, module._settings, not_negative("ids_per_batch", ids_per_batch))
        )

    def extra_repr(self) -> str:
        return f"{len(self.embedding_specs)} tables, {self.optimizer.name}, backend={self.backend!r}"

    def _stats(self) -> list[int]:
        hits, misses, overflows = self._tables.cache_stats()
        return [self._stepper.batches, self._stepper.ids, hits + misses, misses, overflows]

    def _weights(self, table: int | str) -> Part:
        tables = self._settings.tables
        if isinstance(table, str) and table in self._core.by_name:
            return parts_of(self._core, table)[0]
        if isinstance(table, SupportsIndex) and 0 <= operator.index(table) < len(tables):
            return parts_of(self._core, tables[table].name)[0]
        raise ValueError(f"there is no table {table!r}")

    def _live(self, part: Part) -> LiveRows:
        is_on_device = self._core.by_name[part.table].placement == "device"
        return LiveRows.of(part, self.current_device if is_on_device else torch.device("cpu"))


class _Unopened(EmbeddingBags):
    """A module's checked settings, with no tables behind them."""

    def _open(self, settings: Settings) -> None:
        self._core = Core(self.current_device, self.backend, settings)

    def set_loss_scale(self, scale: LossScale) -> None:
        pass
