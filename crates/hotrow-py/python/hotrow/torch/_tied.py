"""The tensors that `state_dict` returns.

Each is a copy, so it stays as it is while the tables train. Until they next change it is also tied to them: changing it
in place changes them too, as with any module's state.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hotrow.torch import _distributed, _state
from hotrow.torch._core import Core
from hotrow.torch._rows import Part, parts_of

_as_plain = torch._C.DisableTorchFunctionSubclass


class Tie:
    """The link from one tensor of a state to the tables. It keeps neither the tables nor the rest of the state alive."""

    def __init__(self, core: Core, key: str, values: Tensor, load: _distributed.Load) -> None:
        self.core, self.key, self.values, self.load = weakref.ref(core), key, values, load
        # The tensor that `values` must be loaded with: the `ids` of a disk or keyed table, or `built_learning_rate` for the rate.
        self.companion: Tie | None = None
        self._stamp: tuple[int, int] | None = None
        self.mark_current()

    def mark_current(self) -> None:
        """Records that the tables now hold `values`. The tie lasts until they next change."""
        if core := self.core():
            self._stamp = core.changes, core.writes[self.key]

    def untie(self) -> None:
        self._stamp = None

    def tied_core(self) -> Core | None:
        core = self.core()
        return core if core and self._stamp == (core.changes, core.writes[self.key]) else None

    def pass_on(self, changed: Tensor) -> None:
        """Writes to the tables what has just been written to `changed`, which is a view of `values`."""
        if not (core := self.tied_core()) or not changed.numel():
            return
        table, _, name = self.key.rpartition(".")
        if name in ("version", "built_learning_rate", "scalars"):
            return
        if name in ("steps", "learning_rate"):
            _state.write(core, {tie.key: tie.values for tie in (self, self.companion) if tie})
        elif name in ("seed", "initial_bound", *_state.KEY_PARTS):
            # These decide which rows are stored and what the others start as, so the whole state is loaded again.
            state = {key: value for key, value in _state.read(core).items() if not key.endswith(".scalars")}
            if not state[self.key].equal(self.values):
                _state.write(core, state | {self.key: self.values})
        else:
            part, rows = next(part for part in parts_of(core, table) if part.name == name), self._rows_under(changed)
            ids = self.companion.values[rows.start : rows.stop] if self.companion else rows
            part.write(ids, self.values[rows.start : rows.stop].view(-1, *part.shape[1:]))
            self.mark_current()

    def _rows_under(self, view: Tensor) -> range:
        first, row_bytes = int(view.storage_offset()), self.values[0].nbytes
        end = first + sum((length - 1) * step for length, step in zip(view.shape, view.stride())) + 1
        return range(first * view.itemsize // row_bytes, -(-end * view.itemsize // row_bytes))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a state's tensor is tied to nothing."""
        return type(None), ()


class StateTensor(Tensor):
    """A tensor of a state, or a view of one."""

    tie: Tie
    # Whether `torch.distributed.checkpoint` reads into this view.
    is_being_loaded: bool

    @staticmethod
    def of(values: Tensor, tie: Tie, is_being_loaded: bool = False) -> "StateTensor":
        # A tensor made in inference mode has no version counter, which is how writes are detected.
        with torch.inference_mode(False):
            if values.is_inference():
                layout = int(values.storage_offset()), values.shape, values.stride()
                values = values.new_empty(0).set_(values.untyped_storage(), *layout)
            tensor: StateTensor = Tensor._make_subclass(StateTensor, values)
        # These go in the instance's attributes, because `async_save` copies those to the plain tensors that it saves.
        vars(tensor).update(tie=tie, is_being_loaded=is_being_loaded, __create_write_items__=_distributed.write_items)
        return tensor

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _as_plain():
            ours = [each for each in tree_leaves((args, kwargs)) if isinstance(each, StateTensor)]
            versions = [each._version for each in ours]
            if func is Tensor.copy_ and len(args) > 1:
                _check_takes_a_row(*args[:2])
            outcome = func(*args, **(kwargs or {}))
            for tensor, version in zip(ours, versions):
                if tensor._version != version:
                    tensor._note_write(_assigned(*args[:2]) if func is Tensor.__setitem__ and tensor is args[0] else tensor)
            if type(outcome) in (list, tuple):
                return type(outcome)(_tied_if_view(each, ours) for each in outcome)
            return _tied_if_view(outcome, ours)

    def _note_write(self, changed: Tensor) -> None:
        if self.is_being_loaded:
            self.tie.load.receive(self.tie, changed.numel())
        elif self.requires_grad:
            # It has become another model's parameter.
            self.tie.untie()
        elif _shares_memory(changed, self.tie.values):
            self.tie.pass_on(changed)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        self.tie.load.notice_set_up(sys._getframe(1))
        with _as_plain():
            return super().device

    def resize_for_load(self, shape: torch.Size) -> None:
        self.tie.untie()
        with torch.inference_mode(False), _as_plain():
            self.tie.values = torch.empty(shape, dtype=self.dtype, device="cpu")
            self.data = self.tie.values

    def __create_chunk_list__(self) -> list[Any]:
        return self.tie.load.expect(self)

    def __get_tensor_shard__(self, index: object) -> Tensor:
        return StateTensor.of(plain(self), self.tie, is_being_loaded=self.tie.load.awaits(self.tie))

    def numpy(self, *, force: bool = False) -> Any:
        """The array is read-only while the tensor is tied, since the tables would not see a write to it."""
        array = plain(self).numpy(force=force)
        array.flags.writeable = self.tie.tied_core() is None
        return array

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __format__(self, specification: str) -> str:
        return format(plain(self), specification)

    def __deepcopy__(self, memo: object) -> Tensor:
        copy: Tensor = plain(self).clone()
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)


def plain(value: Any) -> Any:
    """Returns a `StateTensor` as a plain tensor with the same memory and no tie. Any other value is returned as it is."""
    if not isinstance(value, StateTensor):
        return value
    with _as_plain():
        return value.detach()


def _check_takes_a_row(target: Tensor, source: object) -> None:
    """Refuses a `copy_` into a table that lists no rows. PyTorch would broadcast one row to none, and silently lose it."""
    if isinstance(target, StateTensor) and not target.tie.values.numel() and isinstance(source, Tensor) and source.numel():
        raise ValueError(f"`{target.tie.key}` lists no rows, so `copy_` cannot give it any; use `load_state_dict`")


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    return one.layout == torch.strided and one.untyped_storage() is other.untyped_storage()


def _assigned(tensor: Tensor, index: Any) -> Tensor:
    """A view that covers what `tensor[index] = ...` writes."""
    first = index[0] if isinstance(index, tuple) and index else index
    return tensor[first] if isinstance(first, int | slice) and not isinstance(first, bool) else tensor


def _tied_if_view(value: Any, sources: list[StateTensor]) -> Any:
    if type(value) is Tensor and not value.requires_grad:
        for source in sources:
            if _shares_memory(value, source):
                if source.requires_grad:
                    source.tie.untie()
                return StateTensor.of(value, source.tie, source.is_being_loaded)
    return value


def read_part(part: Part) -> Tensor:
    """A copy of all of one part, tied as the tensors of `read` are."""
    with torch.inference_mode(False):
        tie = Tie(part.core, part.key, part.read(range(part.shape[0])), _distributed.Load(part.core))
        return StateTensor.of(tie.values, tie)


def read(core: Core) -> dict[str, Tensor]:
    # The state may be changed outside inference mode, even if it is taken inside.
    with torch.inference_mode(False):
        load = _distributed.Load(core)
        ties = {key: Tie(core, key, values, load) for key, values in _state.read(core).items()}
        ties["learning_rate"].companion = ties["built_learning_rate"]
        for table in core.by_name:
            for key in (*(part.key for part in parts_of(core, table)), f"{table}.ages", f"{table}.waiting"):
                if key in ties:
                    ties[key].companion = ties.get(f"{table}.ids")
        return {key: StateTensor.of(tie.values, tie) for key, tie in ties.items()}
