"""Embedding bags as a module."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hotrow import _native
from hotrow.torch import _settings, _state
from hotrow.torch._batch import Batch, rank_by_rank, samples_of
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
from hotrow.torch._lending import uncompiled
from hotrow.torch._live import LiveRows
from hotrow.torch._rows import Part
from hotrow.torch._settings import DTYPES, MOMENTS, Spec, choice, float_type, not_negative, refuse_lacking
from hotrow.torch._step import Step, Stepper

# Random weights are drawn about this many at a time.
_DRAWN_WEIGHTS = 1 << 26


class EmbeddingBags(nn.Module):
    """Embedding tables that are looked up together, with the optimizer fused into the backward pass.

    It takes the arguments of FBGEMM's `SplitTableBatchedEmbeddingBagsCodegen`, and refuses by name those that it lacks.
    These are its own:

    - `backend`: "cpu", "wgpu", "cuda" or "hip". The default is `HOTROW_BACKEND`, or else that of the tensors' device.
    - `cache_bytes`: the most device memory for cached rows and their state, in place of `cache_load_factor`.
    - `storage_dir`: a folder for the `MANAGED_CACHING` tables, which are then on disk, and reopen as last flushed.
    - `host_cache_bytes`: the most host memory for the rows of those.
    - `initial_bound`, `seed`: weights start uniform between minus and plus the bound, and cost nothing on disk.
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
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        table_names: Sequence[str] | None = None,
        backend: str | None = None,
        cache_bytes: int | None = None,
        storage_dir: str | os.PathLike[str] | None = None,
        host_cache_bytes: int = 1 << 30,
        initial_bound: float = 0.0,
        seed: int | None = None,
        **others: object,
    ) -> None:
        super().__init__()
        refuse_lacking(others)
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
        )
        self.placeholder_autograd_tensor = nn.Parameter(torch.empty(0, device=self.current_device))
        self._open()

    def _open(self) -> None:
        self._tables = _native.Tables(open_device(self.current_device, self.backend), self._settings)
        self._stepper = Stepper(self._tables, self._settings, self._output_dtype)
        self._skipped_when_warned = 0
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
        if torch.is_grad_enabled() and (anchor.requires_grad or (weights is not None and weights.requires_grad)):
            output: Tensor = Step.apply(anchor, weights, self._stepper, batch, wanted)
        else:
            output, _ = self._stepper.forward(batch, False)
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

    def flush(self) -> None:
        """Waits, and writes every changed row home. Tables on disk are then durable."""
        self._tables.flush()
        if self.bounds_check_mode.name.endswith("WARNING"):
            before, self._skipped_when_warned = self._skipped_when_warned, self.skipped_ids()
            if count := self._skipped_when_warned - before:
                warnings.warn(f"{count} ids were outside their tables, and were skipped", RuntimeWarning, stacklevel=2)

    def skipped_ids(self) -> int:
        """Waits, and returns how many ids the bounds modes WARNING and IGNORE have skipped."""
        return self._tables.skipped_ids()

    def get_weights(self, table: int | str, ids: Tensor | None = None) -> Tensor:
        """Waits, and returns a copy on the CPU of a table's newest weights, or those of some ids."""
        weights = self._find(table)
        return weights.read(range(weights.shape[0]) if ids is None else ids)

    def set_weights(self, table: int | str, tensor: Tensor, ids: Tensor | None = None) -> None:
        """Waits, and replaces those weights. Their optimizer state stays."""
        weights = self._find(table)
        weights.write(range(weights.shape[0]) if ids is None else ids, tensor)

    def split_embedding_weights(self) -> list[Tensor]:
        """A tensor for each table that always has its newest weights. Changing it in place changes the table."""
        return [self._live(self._weights(table), table) for table in range(len(self.embedding_specs))]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """The same for each table's moments. It is empty under SGD."""
        return [list(state.values()) for state in self.get_optimizer_state()]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """The same, under the names that `torch.optim` gives the moments."""
        states = []
        for number, table in enumerate(self._settings.tables):
            state: dict[str, Tensor] = {}
            for name, key, is_rowwise in MOMENTS[self._settings.optimizer.name]:
                shape = (table.rows,) if is_rowwise else (table.rows, table.width)
                state[key] = self._live(Part(self._tables, table.name, name, shape, torch.float32), number)
            states.append(state)
        return [state for state in states if state]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        """Draws every weight from PyTorch's generator."""
        for weights in map(self._weights, range(len(self.embedding_specs))):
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
        for weights, ids in resets:
            weights.reset(ids)

    def get_learning_rate(self) -> float:
        """That of the next backward pass."""
        return self._tables.learning_rate(self._settings.tables[0].name)

    def set_learning_rate(self, lr: float) -> None:
        """For the backward passes from now on. It does not wait."""
        self._tables.set_learning_rate(lr)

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

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Writes what `state_dict` holds to a safetensors file, atomically and in bounded memory."""
        self._tables.save(path)

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Replaces every row with those of such a file, or of plain safetensors weights."""
        self._tables.load(path)

    def extra_repr(self) -> str:
        return f"{len(self.embedding_specs)} tables, {self.optimizer.name}, backend={self.backend!r}"

    def _stats(self) -> list[int]:
        hits, misses, overflows = self._tables.cache_stats()
        return [self._stepper.batches, self._stepper.ids, hits + misses, misses, overflows]

    def _find(self, table: int | str) -> Part:
        for number, found in enumerate(self._settings.tables):
            if table in (number, found.name):
                return self._weights(number)
        raise ValueError(f"there is no table {table!r}")

    def _weights(self, number: int) -> Part:
        table = self._settings.tables[number]
        return Part(self._tables, table.name, "weight", (table.rows, table.width), DTYPES[self._settings.precision])

    def _live(self, part: Part, table: int) -> LiveRows:
        is_on_device = self._settings.tables[table].placement == "device"
        return LiveRows.of(part, self.current_device if is_on_device else torch.device("cpu"))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self.flush()
        destination.update({prefix + name: tensor for name, tensor in _state.read(self._tables).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        needed = _state.needed_keys(self._settings)
        state = {name: given[name] for name in needed + _state.optional_keys(self._settings) if name in given}
        missing_keys += [prefix + name for name in needed if name not in given]
        unexpected_keys += [prefix + name for name in given if name not in state]
        try:
            if state:
                _state.write(self._tables, self._settings, state)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix.rstrip('.') or 'EmbeddingBags'}: {error}")

    def __getstate__(self) -> dict[str, Any]:
        if self._settings.store is not None:
            raise TypeError("tables with a `storage_dir` cannot be copied or pickled; use `state_dict`")
        attributes = {name: value for name, value in super().__getstate__().items() if name != "_stepper"}
        return attributes | {"_tables": _state.read(self._tables)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._open()
        _state.write(self._tables, self._settings, state["_tables"])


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
