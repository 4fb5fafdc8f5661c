"""Tensors that stand for a table's rows, wherever those are.

FBGEMM hands out views of its memory. hotrow's rows have no one address, so each operator on such a tensor fetches the rows
that it covers, and stores them again if it has changed them.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from hotrow.torch._rows import PIECE_WEIGHTS, Part

# Operators whose result does not depend on the old values, so that repeating an interrupted one is safe.
_FILLS = frozenset({"fill_", "zero_", "uniform_", "normal_"})
_OVERWRITES = _FILLS | {"copy_"}
_INITIALISES_STORED = (
    "the table has resumed from its `storage_dir`, and `{}` would replace all its trained rows; initialise it only `if not "
    "table.is_resumed`, or delete the folder to start afresh"
)


def _nested(value: Any, change: Callable[["LiveRows"], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_nested(each, change) for each in value]
    return change(value) if isinstance(value, LiveRows) else value


def _live_among(value: Any) -> Iterator["LiveRows"]:
    for each in value if isinstance(value, list | tuple) else [value]:
        if isinstance(each, LiveRows):
            yield each


class _Fetched:
    """One copy of all the rows that `views` cover in one `Part`. They share it, so that overlapping views still overlap."""

    def __init__(self, views: list["LiveRows"], is_written: bool) -> None:
        self._part = views[0].part
        self._width = self._part.shape[1] if len(self._part.shape) > 1 else 1
        spans = [view.elements() for view in views if view.numel()] or [range(0)]
        first, end = min(span.start for span in spans), max(span.stop for span in spans)
        self._rows = range(first // self._width, -(-end // self._width))
        self._values = self._part.read(self._rows).to(views[0].device)
        self._before = self._bits().clone() if is_written else None

    def view(self, live: "LiveRows") -> Tensor:
        offset = live.storage_offset() - self._rows.start * self._width if live.numel() else 0
        return self._values.as_strided(live.shape, live.stride(), offset)

    def holds(self, value: object) -> bool:
        ours = self._values.untyped_storage()
        return type(value) is Tensor and value.layout == torch.strided and value.untyped_storage() is ours

    def store(self, operator: str) -> None:
        """Writes back only the changed rows: another thread may have trained the rest, and on disk they would take space."""
        if self._before is None:
            return
        changed = (self._bits() != self._before).any(1)
        core, call = self._part.core, (operator, self._part.key, self._rows)
        if operator in _OVERWRITES:
            # Include the rows of an interrupted attempt: only a write of the same rows clears its half-written mark.
            changed = core.stopped_overwrites[call] = changed | core.stopped_overwrites.get(call, False)
        try:
            if changed.all():
                self._part.write(self._rows, self._values)
            else:
                self._part.write(changed.nonzero().flatten() + self._rows.start, self._values[changed])
        except BaseException:
            if operator not in _OVERWRITES and core.is_half_written:
                # Leave a half-written mark that no later write clears, since a repeat would change some rows twice.
                core.tables.begin_write(operator)
            raise
        core.stopped_overwrites.pop(call, None)

    def _bits(self) -> Tensor:
        return self._values.view(len(self._rows), self._width).view(torch.int16)


class LiveRows(Tensor):
    """A view of a table's weights or of one moment. Reads give the newest values, and in-place changes reach the table."""

    part: Part
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, part: Part, device: torch.device, layout: Tensor | None = None) -> Self:
        """Returns a view of all of `part`, or of the elements that the meta tensor `layout` describes."""
        if layout is None:
            layout = torch.empty(part.shape, device="meta")
        live = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=part.dtype, device=device
        )
        live.part = part
        # It has no memory, so code that used its data pointer would crash. Make that raise instead.
        torch._C._set_throw_on_mutable_data_ptr(live)
        return live

    def elements(self) -> range:
        """The range from this view's first element to its last, as flat indices into the whole `Part`."""
        start = int(self.storage_offset())
        return range(start, start + sum((length - 1) * step for length, step in zip(self.shape, self.stride())) + 1)

    def _layout(self) -> Tensor:
        whole = torch.empty(self.part.shape, dtype=self.dtype, device="meta")
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Other libraries' operators, such as the collectives, write tensors without saying so.
        if func.namespace not in ("aten", "hotrow") or torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(f"{func} cannot work on a table's rows; use `get_weights` and `set_weights`")
        # In inference mode, operators such as `to` and `reshape` arrive undecomposed, and only sometimes give a view.
        if (outcome := func.decompose(*args, **kwargs)) is not NotImplemented:
            return outcome
        if func.overloadpacket.__name__ in _FILLS and isinstance(live := args[0], LiveRows):
            if live.part.core.is_resumed and live.numel() == math.prod(live.part.shape):
                raise RuntimeError(_INITIALISES_STORED.format(func.overloadpacket.__name__))
            if live.numel() > PIECE_WEIGHTS and len(live) > 1:
                return _fill_in_pieces(func, args, kwargs)
        return _view(func, args, kwargs) if func.is_view else _compute(func, args, kwargs)

    def _snapshot(self) -> Tensor:
        return self.detach().clone()

    def numpy(self, *, force: bool = False) -> Any:
        """Returns a copy. It is read-only, because a write to it would not reach the table."""
        array = self._snapshot().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._snapshot().tolist()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"LiveRows({self.part.table!r}, {self.part.name!r}, shape={list(self.shape)}, dtype={self.dtype})"

    def __copy__(self) -> Tensor:
        return self.detach()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._snapshot()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._snapshot().__reduce_ex__(protocol)

    def _refuse_address(self, *args: object, **kwargs: object) -> Any:
        raise BufferError("a table's rows have no one address; use `get_weights` and `set_weights`")

    __dlpack__ = apply_ = map_ = map2_ = data_ptr = share_memory_ = storage = untyped_storage = _refuse_address

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "data":
            super().__setattr__(name, value)
        # `weight.data /= 2` changes the rows in place, and then assigns their own view.
        elif not (isinstance(value, LiveRows) and value._identity() == self._identity()):
            raise NotImplementedError("setting `data` cannot change a table's rows; use `copy_` or `set_weights`")

    def _identity(self) -> tuple[object, ...]:
        return self.part, self.shape, self.stride(), self.storage_offset()


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a view operator on the layout alone, without reading any row."""
    base = args[0]
    if not isinstance(base, LiveRows):
        return _compute(func, args, kwargs)
    layout = base._layout()

    def wrap(view: Tensor) -> LiveRows:
        if view.dtype != base.dtype or view.is_neg() or view.untyped_storage() is not layout.untyped_storage():
            raise NotImplementedError(f"{func} cannot work on a table's rows; use `clone` first")
        return LiveRows.of(base.part, base.device, view)

    views = func(layout, *args[1:], **kwargs)
    return wrap(views) if isinstance(views, Tensor) else [wrap(view) for view in views]


def _fill_in_pieces(func: Any, args: Any, kwargs: dict[str, Any]) -> LiveRows:
    """Runs an operator such as `normal_` in bounded memory, as `torch.nn.init` needs for a table larger than the device."""
    live: LiveRows = args[0]
    each = max(PIECE_WEIGHTS * len(live) // live.numel(), 1)
    with live.part.core.writing(f"{func.overloadpacket.__name__} of {live.part.key}"):
        for layout in live._layout().split(each):
            _compute(func, (LiveRows.of(live.part, live.device, layout), *args[1:]), kwargs)
    return live


def _compute(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator on copies of the rows that its arguments cover, and writes back the rows that it changed."""
    schema = func._schema.arguments
    given = {argument.name: value for argument, value in zip(schema, args)} | kwargs
    views = [view for value in given.values() for view in _live_among(value)]
    names = [argument.name for argument in schema if argument.alias_info and argument.alias_info.is_write]
    written = [view for name in names for view in _live_among(given.get(name))]
    fetched = {
        part: _Fetched([view for view in views if view.part == part], any(view.part == part for view in written))
        for part in {view.part for view in views}
    }
    copies = {id(view): fetched[view.part].view(view) for view in views}

    def plain(value: Any) -> Any:
        return _nested(value, lambda view: copies[id(view)])

    outcome = func(*plain(args), **{name: plain(value) for name, value in kwargs.items()})
    if any(copies[id(view)].shape != view.shape for view in written):
        raise ValueError(f"{func} would change the shape of a table's rows")
    originals = {id(copies[id(view)]): view for view in written}

    def result(value: Any) -> Any:
        if id(value) not in originals and any(each.holds(value) for each in fetched.values()):
            raise NotImplementedError(f"{func} would give a view of a mere copy of a table's rows")
        return originals.get(id(value), value)

    outcome = type(outcome)(map(result, outcome)) if isinstance(outcome, list | tuple) else result(outcome)
    for each in fetched.values():
        each.store(func.overloadpacket.__name__)
    return outcome
