"""How a disk shard is saved: as the rows that were ever written, and the rule that gives the rest.

Checkpoints name `rebuild`, so its name and its record are a format. docs/formats.md describes it.
"""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.dlpack import to_dlpack

from hotrow import _native
from hotrow.torch._rows import PIECE_WEIGHTS, lend_rows
from hotrow.torch._settings import Initial, precision_of

VERSION = 1
aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Unwritten:
    """What the rows that were never written hold."""

    seed: int
    # `None` stands for zeros.
    initial: Initial | None

    @staticmethod
    def of(seed: int, initial: Initial | None) -> "Unwritten":
        return Unwritten(seed, initial) if initial is not None and initial.spread else Unwritten(0, None)

    def starting_at(self, row: int, column: int) -> "Unwritten":
        if (own := self.initial) is None:
            return self
        return Unwritten(
            self.seed, dataclasses.replace(own, first_row=own.first_row + row, first_column=own.first_column + column)
        )

    def read(self, rows: range | Tensor, like: Tensor) -> Tensor:
        values = torch.zeros(len(rows), *like.shape[1:], dtype=like.dtype, device="cpu")
        if self.initial is not None and values.numel():
            _native.initial_rows(self.initial, self.seed, precision_of(like.dtype), lend_rows(rows), to_dlpack(values))
        return values

    def __str__(self) -> str:
        if (own := self.initial) is None:
            return "zeros"
        kind = "normal weights with a deviation of" if own.is_normal else "uniform weights within"
        return f"{kind} {own.spread:.7g}, from `seed` {self.seed} and the name {own.table!r}"


class WrittenRows(Tensor):
    """A read-only tensor that holds only some of its rows. Any operator but a slice first works out the others."""

    ids: Tensor
    rows: Tensor
    unwritten: Unwritten
    hotrow_steps: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(length: int, ids: Tensor, rows: Tensor, unwritten: Unwritten, steps: int) -> "WrittenRows":
        own: WrittenRows = Tensor._make_wrapper_subclass(
            WrittenRows, (length, *rows.shape[1:]), dtype=rows.dtype, device=rows.device
        )
        own.ids, own.rows, own.unwritten, own.hotrow_steps = ids, rows, unwritten, steps
        return own

    def _sliced(self, dim: int, start: int | None, end: int | None) -> "WrittenRows":
        kept = range(self.shape[dim])[start:end]
        if dim % self.dim():
            rows, unwritten = self.rows[:, kept.start : kept.stop], self.unwritten.starting_at(0, kept.start)
            return WrittenRows.of(len(self), self.ids, rows, unwritten, self.hotrow_steps)
        first, stop = torch.searchsorted(self.ids, torch.tensor([kept.start, kept.stop], device="cpu")).tolist()
        ids, unwritten = self.ids[first:stop] - kept.start, self.unwritten.starting_at(kept.start, 0)
        return WrittenRows.of(len(kept), ids, self.rows[first:stop], unwritten, self.hotrow_steps)

    def _dense(self) -> Tensor:
        return self.unwritten.read(range(len(self)), self.rows).index_copy_(0, self.ids, self.rows)

    def copy_into(self, target: Tensor) -> None:
        """Works out all the rows, in bounded memory."""
        each = max(PIECE_WEIGHTS // max(math.prod(self.shape[1:]), 1), 1)
        for first in range(0, len(self), each):
            target[first : first + each].copy_(self._sliced(0, first, first + each)._dense())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (outcome := func.decompose(*args, **kwargs)) is not NotImplemented:
            return outcome
        if func in (aten.detach.default, aten.alias.default):
            return args[0]._sliced(0, None, None)
        if func is aten.slice.Tensor and args[4:] in ((), (1,)):
            return WrittenRows._sliced(*args[:4], *(None, 0, None, None)[len(args) :])
        if func._schema.is_mutable and isinstance(args[0], WrittenRows):
            raise NotImplementedError("the saved rows of a disk table cannot be changed; `clone` them first")
        if func is aten.copy_.default and args[0].shape == args[1].shape:
            args[1].copy_into(args[0])
            return args[0]
        args, kwargs = tree_map_only(WrittenRows, WrittenRows._dense, (args, kwargs))
        return func(*args, **kwargs)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"WrittenRows({len(self.ids)} of shape={list(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A slice would be saved with all the memory under it.
        tensors = {
            name: each if each._base is None else each.clone() for name, each in (("ids", self.ids), ("rows", self.rows))
        }
        numbers = {"version": VERSION, "length": len(self), "steps": self.hotrow_steps}
        return rebuild, (numbers | tensors | dataclasses.asdict(self.unwritten),)


def rebuild(record: dict[str, Any]) -> WrittenRows:
    if record["version"] != VERSION:
        raise ValueError(
            f"the saved rows have version {record['version']}, and this release of hotrow reads version {VERSION}"
        )
    length, ids, rows, initial = record["length"], record["ids"].cpu(), record["rows"].cpu(), record["initial"]
    are_inside = not len(ids) or (ids[0] >= 0 and ids[-1] < length)
    if ids.shape != rows.shape[:1] or not are_inside or not (ids.diff() > 0).all():
        raise ValueError("the saved rows of a disk table are damaged: their ids are not ascending, or do not fit the rows")
    return WrittenRows.of(length, ids, rows, Unwritten(record["seed"], initial and Initial(**initial)), record["steps"])


torch.serialization.add_safe_globals([rebuild])
