"""Embedding bags as a module."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import SupportsIndex

import torch
from torch import Tensor, nn

from hotrow.torch import _settings
from hotrow.torch._batch import Batch, rank_by_rank, samples_of
from hotrow.torch._core import Core
from hotrow.torch._devices import backend_for, open_device
from hotrow.torch._enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbOptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from hotrow.torch._gradients import LossScale, Surroundings, checked_scale, is_in_backward_pass
from hotrow.torch._lending import uncompiled
from hotrow.torch._live import LiveRows
from hotrow.torch._persistence import PersistentModule
from hotrow.torch._rows import Ids, Part, as_rows, parts_of
from hotrow.torch._settings import DTYPES, MOMENTS, Spec, choice, float_type, not_negative, refuse_lacking
from hotrow.torch._step import Step, Stepper

# Random weights are drawn about this many at a time.
_DRAWN_WEIGHTS = 1 << 26


class EmbeddingBags(PersistentModule):
    """Embedding tables that are looked up together, with the optimizer fused into the backward pass.

    It takes the arguments of FBGEMM's `SplitTableBatchedEmbeddingBagsCodegen`, and refuses by name those that it lacks.
    These are its own:

    - `backend`: "cpu", "wgpu", "cuda" or "hip". The default is `HOTROW_BACKEND`, or else that of the tensors' device.
    - `cache_bytes`: the most device memory for cached rows and their state, in place of `cache_load_factor`.
    - `storage_dir`: a folder that keeps all the tables from run to run. The `MANAGED_CACHING` ones then live on disk.
    - `host_cache_bytes`: the most host memory for the rows of disk tables.
    - `initial_bound`, `seed`: weights start uniform between minus and plus the bound, and cost nothing on disk.
      Without a seed, one is drawn from PyTorch's generator.
    - `allow_padding`: ids after the last offset are ignored, and are no error.
    - `loss_scale`: see `set_loss_scale`.
    """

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
        **others: object,
    ) -> None:
        super().__init__()
        refuse_lacking(others)
        loss_scale = checked_scale(loss_scale)
        self.embedding_specs = specs = _settings.checked_specs(embedding_specs)
        features = range(len(specs)) if feature_table_map is None else feature_table_map
        self.feature_table_map = [not_negative("feature_table_map", table) for table in features]
        if not self.feature_table_map:
            raise ValueError("`feature_table_map` is empty")
        self.pooling_mode = choice("pooling_mode", pooling_mode, PoolingMode)
        self.bounds_check_mode = choice("bounds_check_mode", bounds_check_mode, BoundsCheckMode)
        self.optimizer = choice("optimizer", optimizer, EmbOptimType)
        self.current_device, self.backend = _place(device, specs[0][3], backend)

        precision = float_type("weights_precision", weights_precision)
        tables = _settings.tables_of(specs, table_names, self.backend, cache_load_factor, storage_dir is not None)
        has_cache = any(table.placement != "device" for table in tables)
        if has_cache and cache_precision is not None and float_type("cache_precision", cache_precision) != precision:
            raise NotImplementedError("hotrow does not support a `cache_precision` other than `weights_precision`")
        rule = _settings.optimizer_of(
            optimizer, learning_rate, eps, (beta1, beta2), weight_decay, weight_decay_mode, max_norm
        )
        self._output_dtype = DTYPES[float_type("output_dtype", output_dtype)]
        self._settings = _settings.Settings(
            tables=tables,
            features=self.feature_table_map,
            precision=precision,
            initial_bound=initial_bound,
            pooling=self.pooling_mode.name.lower(),
            optimizer=rule,
            max_gradient=max_gradient if gradient_clipping else None,
            stochastic_rounding=bool(stochastic_rounding),
            skips_bad_ids=self.bounds_check_mode.name.endswith(("WARNING", "IGNORE")),
            is_lru=choice("cache_algorithm", cache_algorithm, CacheAlgorithm) == CacheAlgorithm.LRU,
            cache_bytes=_settings.cache_bytes_of(tables, precision, rule, cache_bytes, cache_sets),
            host_cache_bytes=not_negative("host_cache_bytes", host_cache_bytes),
            store=None if storage_dir is None else os.fspath(storage_dir),
            seed=None if seed is None else not_negative("seed", seed),
            drawn_seed=int(torch.randint(2**63 - 1, (), device="cpu")) if seed is None and initial_bound else None,
            allows_padding=bool(allow_padding),
        )
        self.placeholder_autograd_tensor = nn.Parameter(torch.empty(0, device=self.current_device))
        self._open()
        self.set_loss_scale(loss_scale)

    def _open(self) -> None:
        self._core = Core(open_device(self.current_device, self.backend, must_work=True), self._settings)
        self._tables = self._core.tables
        self._stepper = Stepper(self._core, self._output_dtype, self.bounds_check_mode.name.endswith("WARNING"))
        self._stats_when_reset = [0] * 5

    @uncompiled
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
        """Pools one bag for each feature and sample, feature after feature. The result is on the device of `indices`."""
        refuse_lacking(others)
        weights, wanted, per_rank = per_sample_weights, feature_requires_grad, batch_size_per_feature_per_rank
        features, anchor = len(self.feature_table_map), self.placeholder_autograd_tensor
        if wanted is not None and wanted.shape != (features,):
            raise ValueError(f"`feature_requires_grad` has shape {list(wanted.shape)}, and there are {features} features")
        batch = Batch(samples_of(offsets, features, per_rank), indices, offsets, weights)
        # Activation checkpointing repeats a forward pass during the backward one, outside the wrappers that it first ran in.
        if not is_in_backward_pass():
            self._stepper.surroundings = Surroundings.of(self, anchor)
        if torch.is_grad_enabled() and (anchor.requires_grad or (weights is not None and weights.requires_grad)):
            output: Tensor = Step.apply(anchor, weights, self._stepper, batch, wanted)
        else:
            output, _, _ = self._stepper.forward(batch, False)
        if per_rank is None or self.pooling_mode == PoolingMode.NONE:
            return output
        return rank_by_rank(output, self._stepper.widths, per_rank)

    @uncompiled
    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Starts to bring a later batch's rows to the device. It needs no stream of its own, and changes no result."""
        samples = samples_of(offsets, len(self.feature_table_map), batch_size_per_feature_per_rank)
        is_trainable = self.training and self.placeholder_autograd_tensor.requires_grad
        self._stepper.prefetch(Batch(samples, indices, offsets, None), is_trainable)

    def skipped_ids(self) -> int:
        """Waits, and returns how many ids the bounds modes WARNING and IGNORE have skipped."""
        return self._tables.skipped_ids()

    def get_weights(self, table: int | str, ids: Ids | None = None) -> Tensor:
        """Waits, and returns a copy on the CPU of a table's newest weights, or those of some ids."""
        weights = self._weights(table)
        return weights.read(range(weights.shape[0]) if ids is None else as_rows(ids))

    def set_weights(self, table: int | str, tensor: Tensor, ids: Ids | None = None) -> None:
        """Waits, and replaces those weights. Their optimizer state stays."""
        weights = self._weights(table)
        weights.write(range(weights.shape[0]) if ids is None else as_rows(ids), tensor)

    def lost_rows(self, table: int | str) -> list[range]:
        """Waits, and returns the ids whose rows were in damaged blocks of the store. `set_weights` mends them."""
        return [range(*ids) for ids in self._tables.lost_rows(self._weights(table).table)]

    def reset_lost_rows(self, table: int | str) -> None:
        """Waits, and gives the lost rows their initial values and zero state."""
        self._tables.reset_lost_rows(self._weights(table).table)
        self._core.changes += 1

    def split_embedding_weights(self) -> list[Tensor]:
        """A tensor for each table that always has its newest weights. Changing it in place changes the table."""
        return [self._live(self._weights(table)) for table in self._core.by_name]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """The same for each table's moments. It is empty under SGD."""
        return [list(state.values()) for state in self.get_optimizer_state()]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """The same, under the names that `torch.optim` gives the moments."""
        names = [name for _, name, _ in MOMENTS[self._settings.optimizer.name]]
        return [dict(zip(names, map(self._live, parts_of(self._core, table)[1:]))) for table in self._core.by_name if names]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        """Draws every weight from PyTorch's generator."""
        # A bad range raises here, before the write has begun.
        torch.empty(0, dtype=DTYPES[self._settings.precision], device="cpu").uniform_(min_val, max_val)
        with self._core.writing("init_embedding_weights_uniform"):
            for weights in map(self._weights, self._core.by_name):
                count, width = weights.shape
                for first in range(0, count, _DRAWN_WEIGHTS // width):
                    rows = range(first, min(count, first + _DRAWN_WEIGHTS // width))
                    drawn = torch.empty(len(rows), width, dtype=weights.dtype, device=self.current_device)
                    weights.write(rows, drawn.uniform_(min_val, max_val))

    def reset_embedding_weight_momentum(
        self, pruned_indices: Tensor, pruned_indices_offsets: Tensor, logical_table_ids: Tensor, buffer_ids: Tensor
    ) -> None:
        """Zeroes the weights and state of slice `buffer_ids[i]` of the ids, in the table of feature `logical_table_ids[i]`."""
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
        """That of the next backward pass."""
        return self._tables.learning_rate(self._settings.tables[0].name)

    def set_learning_rate(self, lr: float) -> None:
        """For the backward passes from now on. It does not wait."""
        self._tables.set_learning_rate(lr)

    def set_loss_scale(self, scale: LossScale) -> None:
        """Says what the loss is multiplied by: a `GradScaler`, or a number, which is 1 for no scale.

        The rows then get the true gradient. With a scale, one that has overflowed skips their step, with no error or wait.
        """
        self._stepper.loss_scale = checked_scale(scale)

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """Of these, only "lr" can change."""
        for name in params_dict.keys() - {"lr"}:
            raise NotImplementedError(f"hotrow does not support changing `{name}`")
        if params_dict:
            self.set_learning_rate(params_dict["lr"])

    def set_optimizer_step(self, step: int) -> None:
        """Sets the number of backward passes so far, on which Adam depends."""
        self._tables.set_steps(not_negative("step", step))

    def reset_cache_states(self) -> None:
        """Waits, and empties the cache. Its changed rows go home first."""
        self._tables.empty_caches()

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        """Waits, and returns batches, ids, distinct cached rows, misses, and misses that got no place. The sixth is -1."""
        refuse_lacking({"use_local_cache": use_local_cache})
        return torch.tensor([now - then for now, then in zip(self._stats(), self._stats_when_reset)] + [-1], device="cpu")

    def reset_uvm_cache_stats(self) -> None:
        """Waits, and starts those counts again."""
        self._stats_when_reset = self._stats()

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


def _place(device: torch.device | str | int | None, compute: ComputeDevice, backend: str | None) -> tuple[torch.device, str]:
    """The device of the tensors, and the backend."""
    if isinstance(device, int):
        device = f"cuda:{device}"
    device = torch.device(compute.name.lower() if device is None else device)
    backend = backend_for(device, backend)
    if device.type == "cpu" or backend not in ("cuda", "hip"):
        return torch.device("cpu"), backend
    if not torch.cuda.is_available():
        raise RuntimeError('PyTorch finds no CUDA device; use ComputeDevice.CPU, with backend="wgpu" for any other GPU')
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index), backend
