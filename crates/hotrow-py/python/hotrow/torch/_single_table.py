"""`SingleTable`: what `nn.Embedding` and `nn.EmbeddingBag` share. That is one table, whose state is its `weight`."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, cast

import torch
from torch import Tensor, nn
from typing_extensions import Self

from hotrow import _native
from hotrow.torch import _rebuilding, _state, _tied
from hotrow.torch._chunks import CHUNK_ROWS, Chunks, chunks_of
from hotrow.torch._core import Core
from hotrow.torch._devices import device_and_backend
from hotrow.torch._keys import RULES, KeyStats, keys_of, stats_of, with_rules
from hotrow.torch._live import LiveRows
from hotrow.torch._module import TableModule
from hotrow.torch._rows import Ids, Part, as_rows, parts_of, pieces_of
from hotrow.torch._settings import OptimizerSettings, Settings, TableSettings, draw_seed, not_negative, precision_of

if TYPE_CHECKING:
    from hotrow.torch._optimizer import TableOptimizer

Placement: TypeAlias = Literal["device", "host", "disk"]

NAME = "embedding"
# The state of a keyed table, with the names that `_state` has for it. The seed decides the rows of later keys.
_KEYED_STATE = {name: f"{NAME}.{name}" for name in ("weight", *_state.KEY_PARTS)} | {"seed": "seed"}
_NO_STATE = OptimizerSettings("exact_sgd", 0.0, 1e-8, (0.9, 0.999), 0.0, 0.0, 0.0)
_FIXED = "num_embeddings", "embedding_dim", "padding_idx", "max_norm", "scale_grad_by_freq", "mode"
_DENSE_USE = (
    "hotrow does not support a gradient through a table's `weight`, as when an output layer shares it; call the table to "
    "look rows up, or use `weight.detach()`"
)


class Options(TypedDict, total=False):
    """The arguments that hotrow adds to PyTorch's."""

    placement: Placement | None
    cache_bytes: int | None
    storage_dir: str | os.PathLike[str] | None
    host_cache_bytes: int
    backend: str | None
    seed: int | None
    admit_after: int | None
    expire_after: int | None
    max_keys: int | None
    expected_keys: int | None


class Weight(LiveRows):
    """A table's `weight`. Freezing it freezes the table."""

    module: "SingleTable"

    def requires_grad_(self, mode: bool = True) -> "Weight":
        self.requires_grad = mode
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.module.requires_grad_(value)
        super().__setattr__(name, value)


def _refuse_gradient(gradient: Tensor) -> None:
    raise NotImplementedError(_DENSE_USE)


def _placement_of(options: Options) -> Placement | None:
    placement, has_store = options.get("placement"), options.get("storage_dir") is not None
    if placement not in (None, "device", "host", "disk"):
        raise ValueError(f'`placement` is {placement!r}, and must be "device", "host" or "disk"')
    if placement == "disk" and not has_store:
        raise ValueError('`placement="disk"` needs a `storage_dir`')
    return placement or ("disk" if has_store else None)


class SingleTable(TableModule):
    # `None` if the table is keyed.
    num_embeddings: Any
    embedding_dim: int
    padding_idx: int | None
    # Whatever the argument says: `DistributedDataParallel` would expect a sparse `grad` on the empty parameter.
    sparse = False

    def __init__(
        self,
        shape: tuple[int | None, int],
        pooling: str,
        padding_idx: int | None,
        weight: Tensor | None,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
        options: Options,
    ) -> None:
        # The next base is PyTorch's table, whose constructor would allocate a weight.
        nn.Module.__init__(self)
        for name in options.keys() - Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument `{name}`")
        rows, width = self.num_embeddings, self.embedding_dim = (
            None if shape[0] is None else not_negative("num_embeddings", shape[0]),
            not_negative("embedding_dim", shape[1]),
        )
        if padding_idx is not None and not -(most := 2**63 if rows is None else rows) <= padding_idx < most:
            raise ValueError(
                f"`padding_idx` is {padding_idx}, and must be {'an int64' if rows is None else f'within the {rows} rows'}"
            )
        if weight is not None and weight.shape != (rows, width):
            raise ValueError(f"the weights have shape {list(weight.shape)}, and the table has {[rows, width]}")
        self.padding_idx = padding_idx if padding_idx is None or rows is None else padding_idx % rows
        anchor = (torch.empty if weight is None else weight.new_empty)(0, device=device, dtype=dtype)
        placement, store, seed = _placement_of(options), options.get("storage_dir"), options.get("seed")
        cache_bytes = options.get("cache_bytes")
        settings = Settings(
            tables=with_rules([TableSettings.of(NAME, rows, width, placement or "device", 0.0)], options),
            features=[0],
            precision=precision_of(anchor.dtype),
            initial_bound=1.0,
            pooling="none" if pooling == "max" else pooling,
            optimizer=_NO_STATE,
            max_gradient=None,
            stochastic_rounding=True,
            skips_bad_ids=False,
            is_lru=False,
            cache_bytes=None if cache_bytes is None else not_negative("cache_bytes", cache_bytes),
            host_cache_bytes=not_negative("host_cache_bytes", options.get("host_cache_bytes", 1 << 30)),
            store=None if store is None else os.path.abspath(store),
            seed=None if seed is None else not_negative("seed", seed),
            drawn_seed=draw_seed() if seed is None and weight is None else None,
            is_nn=True,
            chooses_placement=placement is None,
            takes_stored_optimizer=True,
            padding_id=self.padding_idx,
            is_pooled_further=pooling == "max",
        )
        self._chosen_backend = options.get("backend")
        self.placeholder_autograd_tensor = nn.Parameter(anchor)
        self._start(Core(*self._place(), settings))
        _native.Tables.check(settings)
        self._core.is_resumed = settings.store is not None and _native.stored_optimizer(settings.store) is not None
        if weight is not None and not weight.is_meta:
            if self.is_resumed:
                raise FileExistsError(f"the store at {settings.store} already has a table, which the weights would replace")
            self._write(weight)

    def _place(self) -> tuple[torch.device, str]:
        device = self.placeholder_autograd_tensor.device
        if device.type == "meta":
            return device, ""
        own, backend = device_and_backend(device, self._chosen_backend)
        if own != device:
            raise ValueError(f"the table is on {device}, which the {backend} backend cannot use; keep it on the CPU")
        return own, backend

    @property
    def _part(self) -> Part:
        return parts_of(self._core, NAME)[0]

    @property
    def weight(self) -> Tensor:
        """A view of the weights. It shows the newest values, and in-place changes reach the table."""
        weight = Weight.of(self._part, self._core.device)
        weight.module = self
        if self.placeholder_autograd_tensor.requires_grad and not weight.is_inference():
            weight.requires_grad_().register_hook(_refuse_gradient)
        return weight

    @property
    def is_resumed(self) -> bool:
        """Whether the `storage_dir` already had the table when the module was made."""
        return self._core.is_resumed

    @property
    def placement(self) -> str:
        """Where the rows live: "device", "host" or "disk". If hotrow is to choose that, it builds the table to do so."""
        if self._settings.chooses_placement:
            self._tables.wait()
        return self._settings.tables[0].placement

    def _set_options(self) -> str:
        """The end of the module's `repr`."""
        rules = self._settings.tables[0].keys
        options = {"padding_idx": self.padding_idx} | ({} if rules is None else vars(rules))
        return "".join(f", {name}={value}" for name, value in options.items() if value is not None)

    def keys(self) -> Tensor:
        """Waits, and returns the keys that have a row in a keyed table, in ascending order and on the CPU."""
        return keys_of(self._core, NAME)

    def key_stats(self) -> KeyStats:
        """Waits, and returns the counts of a keyed table."""
        return stats_of(self._core, NAME)

    def get_weights(self, ids: Ids) -> Tensor:
        """Waits, and returns a CPU copy of the newest weights of `ids`. A key that has no row reads zeros."""
        return self._part.read(as_rows(ids))

    def iter_weights(self, rows: int = CHUNK_ROWS) -> Chunks:
        """Yields all the ids of the table with what `get_weights` gives for them, up to `rows` at a time."""
        return chunks_of(self.keys() if self._part.is_keyed else self._part.shape[0], rows, self.get_weights)

    def set_weights(self, tensor: Tensor, ids: Ids) -> None:
        """Waits, and replaces the weights of `ids` with the rows of `tensor`, adding any new key. Optimizer state is kept."""
        self._part.write(as_rows(ids), tensor)

    def reset_parameters(self) -> None:
        """Draws new initial weights, and forgets the optimizer's state. A store that has been flushed keeps its rows."""
        self._core.check_is_not_closed()
        if self._core.has_open_store:
            raise NotImplementedError("hotrow does not support `reset_parameters` on an open `storage_dir`")
        self._stepper.pending.discard()
        self._core.take_over(Core(*self._place(), replace(self._settings, seed=None, drawn_seed=draw_seed())))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise NotImplementedError("hotrow does not support replacing or sharing `weight`; use `weight.copy_`")
        if name in RULES or (name in _FIXED and vars(self).get(name, value) != value):
            raise NotImplementedError(f"hotrow does not support changing `{name}` once a table has been made")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves the table as `to`, `cuda`, `half` and their like move a parameter."""
        anchor, core = self.placeholder_autograd_tensor, self._core
        before = anchor.device, anchor.dtype
        super()._apply(fn, recurse)
        try:
            precision, place = precision_of(self.placeholder_autograd_tensor.dtype), self._place()
            if (self.placeholder_autograd_tensor.device, precision) != (core.device, core.settings.precision):
                if not self._stepper.pending.is_empty:
                    raise RuntimeError("a table cannot move while it has a gradient; call `step` or `zero_grad` first")
                _rebuilding.rebuild(core, *place, replace(core.settings, precision=precision))
        except BaseException:
            super()._apply(lambda tensor: tensor.new_empty(0, device=before[0], dtype=before[1]))
            raise
        return self

    def _write(self, weights: Tensor) -> None:
        """Replaces all the weights, a piece at a time. They are checked first, so that bad ones change nothing."""
        part = self._part
        for rows in pieces_of(part):
            if not all(bound.isfinite() for bound in weights[rows.start : rows.stop].detach().to(part.dtype).aminmax()):
                raise ValueError(f"the weights have a value that is not finite as {part.dtype}")
        with self._core.writing("weight"):
            for rows in pieces_of(part):
                part.write(rows, weights[rows.start : rows.stop])

    def _state_keys(self) -> list[str]:
        return [*_KEYED_STATE] if self._part.is_keyed else ["weight"]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        part = self._part
        if part.is_keyed:
            destination.update({prefix + key: tensor for key, tensor in self._keyed_state().items()})
            return
        if self._core.device.type == "meta":
            destination[prefix + "weight"] = torch.empty(part.shape, dtype=part.dtype, device="meta")
            return
        self._prepare_state()
        destination[prefix + "weight"] = _tied.read_part(part)

    def _keyed_state(self) -> dict[str, Tensor]:
        if self._core.device.type == "meta":
            shapes = {"weight": self._part.shape, "ids": (0,), "ages": (0,), "waiting": (0, 3), "seed": ()}
            dtypes = {"weight": self._part.dtype}
            return {
                key: torch.empty(shape, dtype=dtypes.get(key, torch.int64), device="meta") for key, shape in shapes.items()
            }
        self._prepare_state()
        state = _tied.read(self._core)
        return {key: state[name] for key, name in _KEYED_STATE.items()}

    def _load_keyed(self, state: dict[str, Any]) -> None:
        tensors = {name: _tied.plain(state[key]) for key, name in _KEYED_STATE.items()}
        if isinstance(weights := tensors[self._part.key], Tensor):
            tensors[self._part.key] = weights.detach().to(self._part.dtype)
        _state.write(self._core, tensors)
        # Moments that were loaded first must reach the table before a checkpoint or a flush can.
        if (optimizer := self._stepper.pending.optimizer) is not None:
            cast("TableOptimizer", optimizer)._write_awaiting(may_wait=True)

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
        key, shape, own_keys = prefix + "weight", self._part.shape, [prefix + own for own in self._state_keys()]
        unexpected_keys += [other for other in state_dict if other.startswith(prefix) and other not in own_keys]
        weights = _tied.plain(state_dict.get(key))
        if missing := [own for own in own_keys if own not in state_dict]:
            missing_keys += missing
            if len(missing) < len(own_keys):
                error_msgs.append(f"{key} is of a keyed table, which takes all of {', '.join(own_keys)} or none")
        elif not isinstance(weights, Tensor) or (weights.shape != shape and not self._part.is_keyed):
            found = list(weights.shape) if isinstance(weights, Tensor) else type(weights).__name__
            error_msgs.append(f"size mismatch for {key}: the state has {found}, and the table has {list(shape)}")
        else:
            try:
                if local_metadata.get("assign_to_params_buffers") and self._core.device.type == "meta":
                    self.to_empty(device=weights.device).to(weights.dtype)
                if self._part.is_keyed:
                    self._load_keyed({own.removeprefix(prefix): state_dict[own] for own in own_keys})
                else:
                    self._write(weights)
                self._core.note_load(error_msgs)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{key}: {error}")

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the weights, and no optimizer."""
        attributes, part = self._attributes_to_copy(), self._part
        seed = _native.scalars(self._tables)[0] if self._core.is_open else self._settings.seed
        weights: Tensor | dict[str, Tensor] | None = None
        if not self._core.is_as_built:
            weights = self._keyed_state() if part.is_keyed else part.read(range(part.shape[0]))
        return attributes | {"_table": (replace(self._settings, optimizer=_NO_STATE, seed=seed), weights)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        settings, weights = vars(self).pop("_table")
        self._start(Core(*self._place(), settings))
        if isinstance(weights, dict):
            self._load_keyed(weights)
            self._core.note_load()
        elif weights is not None:
            self._write(weights)
