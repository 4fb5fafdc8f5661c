"""Tensors that stand for a table's rows, wherever those are.

FBGEMM hands out views of its memory. hotrow's rows have no one address, so each operator on such a tensor fetches the rows
that it names, and stores them again if it has changed them.
"""

import math
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from hotrow.torch._fetched import View, compute, refuse_keyed
from hotrow.torch._rows import FILLS, PIECE_WEIGHTS, Viewable

CPU = torch.device("cpu")
# Operators that read only the shape, dtype and device of their first argument.
_SHAPE_ONLY = frozenset(
    {"is_pinned", "is_same_size", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"}
    | {f"{kind}_like" for kind in ("empty", "full", "ones", "rand", "randint", "randn", "zeros")}
)
_NO_ADDRESS = "a table's rows have no one address or data pointer; use `get_weights` and `set_weights`"
_INITIALISES_STORED = (
    "the table has resumed from its `storage_dir`, and `{}` would replace all its trained rows; initialise it only `if not "
    "table.is_resumed`, or delete the folder to start afresh"
)


class _NoStorage:
    """What a view has for a storage. `torch.distributed.checkpoint` asks its size, and nothing else is possible."""

    def __init__(self, size: int) -> None:
        self.size = self.nbytes = lambda: size

    def __getattr__(self, name: str) -> Any:
        raise BufferError(_NO_ADDRESS)


class LiveRows(View):
    """A view of a table's weights or of one moment. Reads give the newest values, and in-place changes reach the table."""

    @classmethod
    def of(cls, part: Viewable, device: torch.device, layout: Tensor | None = None) -> Self:
        """Returns a view of all of `part`, or of the elements that the meta tensor `layout` describes."""
        if layout is None:
            layout = torch.empty(part.shape, device="meta")
        live = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=part.dtype, device=device
        )
        live.part = part
        # It has no memory, so code that used its data pointer would crash. So would a tensor that took it as its `data`.
        torch._C._set_storage_access_error_msg(live, _NO_ADDRESS)
        return live

    def _viewed(self, layout: Tensor, device: torch.device | None = None) -> "LiveRows":
        return LiveRows.of(self.part, device or self.device, layout)

    def on_host(self) -> Any:
        """The same view, whose operators run on the CPU."""
        return self._viewed(self._layout(), CPU)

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
        name, live = func.overloadpacket.__name__, args[0]
        if name == "copy_" and isinstance(args[1], LiveRows) and not isinstance(live, LiveRows):
            args = live, args[1].on_host()
        if not isinstance(live, LiveRows):
            return compute(func, args, kwargs)
        if name in _SHAPE_ONLY:
            return func(torch.empty((), dtype=live.dtype, device=live.device).expand(live.shape), *args[1:], **kwargs)
        if name == "_to_copy" and live.is_cuda:
            # The rows arrive on the host, and all of them might not fit on the view's device.
            return func(live.on_host(), **{"device": live.device} | kwargs)
        if name == "copy_":
            live._assign(args[1])
            return live
        if name in FILLS:
            return _fill(func, args, kwargs)
        return _view(func, args, kwargs) if func.is_view else compute(func, args, kwargs)

    def _assign(self, source: Tensor) -> None:
        """`copy_`, in bounded memory."""
        refuse_keyed(self)
        is_same_part = isinstance(source, LiveRows) and source.part == self.part
        if isinstance(source, LiveRows) and source._identity() == self._identity():
            return
        if is_same_part or self.numel() <= PIECE_WEIGHTS or len(self) == 1:
            return _assign_piece(self, source)
        pieces = self._pieces()
        sources = source.detach().expand(self.shape).split([len(piece) for piece in pieces])
        # `isfinite` of the whole tensor would allocate a mask of its size.
        if type(source) is Tensor and not torch.stack(source.aminmax()).to(self.dtype).isfinite().all():
            raise ValueError(f"the tensor has a value that is not finite as {self.dtype}")
        with self.part.writing("copy_"):
            for piece, values in zip(pieces, sources):
                _assign_piece(piece, values)

    def _pieces(self) -> list["LiveRows"]:
        return [self._viewed(layout) for layout in self._layout().split(max(PIECE_WEIGHTS * len(self) // self.numel(), 1))]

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
        raise BufferError(_NO_ADDRESS)

    __dlpack__ = apply_ = map_ = map2_ = data_ptr = share_memory_ = storage = _refuse_address

    def untyped_storage(self) -> Any:
        return _NoStorage(self.nbytes)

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
    base: LiveRows = args[0]
    layout = base._layout()

    def wrap(view: Tensor) -> LiveRows:
        if view.dtype != base.dtype or view.is_neg() or view.untyped_storage() is not layout.untyped_storage():
            raise NotImplementedError(f"{func} cannot work on a table's rows; use `clone` first")
        return base._viewed(view)

    views = func(layout, *args[1:], **kwargs)
    return wrap(views) if isinstance(views, Tensor) else [wrap(view) for view in views]


def _fill(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator such as `normal_` in bounded memory, as `torch.nn.init` needs for a table larger than the device."""
    live, name = args[0], func.overloadpacket.__name__
    refuse_keyed(live)
    if live.part.is_resumed and live.numel() == math.prod(live.part.shape):
        raise RuntimeError(_INITIALISES_STORED.format(name))
    if live.numel() <= PIECE_WEIGHTS or len(live) == 1:
        return compute(func, args, kwargs)
    with live.part.writing(name):
        for piece in live._pieces():
            compute(func, (piece, *args[1:]), kwargs)
    return live


def _assign_piece(live: LiveRows, source: Tensor) -> None:
    is_whole_rows = live.shape[1:] == live.part.shape[1:] and live.is_contiguous() and live.row_of_each_index()
    # A store is to take only the rows that change, so those must be read first.
    if is_whole_rows and not live.part.is_stored and type(source) is Tensor and source.shape == live.shape:
        live.part.write(live.covered_rows(), source.to(live.dtype))
    else:
        compute(torch.ops.aten.copy_.default, (live, source), {})
