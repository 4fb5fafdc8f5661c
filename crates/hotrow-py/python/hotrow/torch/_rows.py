"""Reading and writing one `Part` of a table's rows: their weights, or one of the optimizer's moments."""

import math
import operator
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, SupportsIndex, TypeAlias

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from hotrow import _native
from hotrow.torch._core import Core
from hotrow.torch._keys import keys_of
from hotrow.torch._lending import Capsule, lend_from_host
from hotrow.torch._settings import DTYPES, MOMENTS

# Work on a whole table takes about this many weights at a time, to bound its memory.
PIECE_WEIGHTS = 1 << 26

# Operators whose result does not depend on the old values, so that repeating an interrupted one is safe.
FILLS = frozenset({"fill_", "zero_", "uniform_", "normal_"})
_OVERWRITES = FILLS | {"copy_"}

Ids: TypeAlias = Tensor | Iterable[SupportsIndex]


def as_rows(ids: Ids) -> range | Tensor:
    if isinstance(ids, Tensor) or (isinstance(ids, range) and ids.step == 1 and 0 <= ids.start <= ids.stop < 2**63):
        return ids
    try:
        listed = list(ids)
        if bool in map(type, listed):
            raise TypeError("it is a mask")
        numbers = [*map(operator.index, listed)]
    except TypeError as error:
        raise TypeError(f"`ids` must be a sequence of integers: {error}") from None
    for position, number in enumerate(numbers):
        if not -(2**63) <= number < 2**63:
            raise ValueError(f"id {number} at position {position} is outside every table; pass a key as an int64")
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def lend_rows(rows: range | Tensor) -> tuple[int, int] | Capsule:
    if isinstance(rows, range):
        return rows.start, rows.stop
    if rows.dtype not in (torch.int32, torch.int64) or rows.dim() != 1:
        raise TypeError(f"`ids` is {rows.dtype} in {rows.dim()} dimensions, and must be int32 or int64 in one")
    return lend_from_host(rows.long())


class Viewable(Protocol):
    """What a view needs of the rows that it stands for. `Part` describes each member."""

    @property
    def table(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def is_keyed(self) -> bool: ...
    @property
    def is_resumed(self) -> bool: ...
    @property
    def is_stored(self) -> bool: ...
    def read(self, rows: range | Tensor) -> Tensor: ...
    def write(self, rows: range | Tensor, values: Tensor) -> None: ...
    def write_changed(self, operator: str, rows: range | Tensor, changed: Tensor, values: Tensor) -> None: ...
    def writing(self, operator: str) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Part:
    """A table's weights, or one of its optimizer moments."""

    core: Core
    table: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def key(self) -> str:
        """The part's key in a `state_dict`."""
        return f"{self.table}.{self.name}"

    @property
    def is_keyed(self) -> bool:
        """Whether its rows are known by their keys. Its shape then has none."""
        return self.core.by_name[self.table].keys is not None

    @property
    def is_resumed(self) -> bool:
        return self.core.is_resumed

    @property
    def is_stored(self) -> bool:
        return self.core.settings.store is not None

    def writing(self, operator: str) -> AbstractContextManager[None]:
        """Makes the writes in a `with` block one."""
        return self.core.writing(f"{operator} of {self.key}")

    def chosen(self, ids: Ids | None) -> range | Tensor:
        """The rows of `ids`, or else all of them. Those of a keyed table are in the order of their keys."""
        if ids is not None:
            return as_rows(ids)
        return keys_of(self.core, self.table) if self.is_keyed else range(self.shape[0])

    def read(self, rows: range | Tensor) -> Tensor:
        """Returns the newest values of `rows`, on the CPU."""
        self._check_is_current()
        lent, values = lend_rows(rows), torch.empty(len(rows), *self.shape[1:], dtype=self.dtype, device="cpu")
        _native.read_rows(self.core.tables, self.table, self.name, lent, to_dlpack(values))
        return values

    def write(self, rows: range | Tensor, values: Tensor) -> None:
        self._check_is_current()
        lent, given, needed = lend_rows(rows), list(values.shape), [len(rows), *self.shape[1:]]
        if given != needed:
            raise ValueError(f"the tensor has shape {given}, and those rows of table {self.table!r} have {needed}")
        if values.is_complex():
            raise TypeError(f"the tensor is {values.dtype}, and must be real")
        values = values.detach().cpu()
        lent_values = lend_from_host(values if values.dtype == self.dtype else values.float())
        _native.write_rows(self.core.tables, self.table, self.name, lent, lent_values)
        self.core.writes[self.key] += 1

    def write_changed(self, operator: str, rows: range | Tensor, changed: Tensor, values: Tensor) -> None:
        """Writes only the `changed` rows: another thread may have trained the rest, and on disk they would take space."""
        core, call = self.core, (operator, self.key, rows)
        if operator in _OVERWRITES:
            # Include the rows of an interrupted attempt: only a write of the same rows clears its half-written mark.
            changed = core.stopped_overwrites[call] = changed | core.stopped_overwrites.get(call, False)
        try:
            if changed.all():
                self.write(as_rows(rows), values)
            else:
                ids = changed.nonzero().flatten() * rows.step + rows.start if isinstance(rows, range) else rows[changed]
                self.write(ids, values[changed])
        except BaseException:
            if operator not in _OVERWRITES and core.is_half_written:
                # Leave a half-written mark that no later write clears, since a repeat would change some rows twice.
                core.tables.begin_write(operator)
            raise
        core.stopped_overwrites.pop(call, None)

    def _check_is_current(self) -> None:
        if self not in parts_of(self.core, self.table):
            raise ValueError("the table has changed its dtype or its optimizer since this view of it was taken")

    def reset(self, ids: Tensor) -> None:
        """Zeroes this part, and all the optimizer state, in the rows of `ids`. It adds no key."""
        if self.is_keyed:
            ids = ids.cpu()[torch.isin(ids.cpu(), keys_of(self.core, self.table))]
        self.write(ids, torch.zeros(len(ids), *self.shape[1:], device="cpu"))
        _native.reset_rows(self.core.tables, self.table, lend_rows(ids))
        self.core.changes += 1


def pieces_of(part: Viewable) -> Iterator[range]:
    """All the rows of `part`, a bounded number at a time."""
    rows, each = part.shape[0], PIECE_WEIGHTS // math.prod(part.shape[1:])
    return (range(first, min(rows, first + each)) for first in range(0, rows, each))


def parts_of(core: Core, name: str) -> list[Part]:
    """A table's weights, and then its moments."""
    table, settings = core.by_name[name], core.settings
    moments = (
        Part(core, name, moment, (table.rows,) if is_rowwise else (table.rows, table.width), torch.float32)
        for moment, _, is_rowwise in MOMENTS[settings.optimizer.name]
    )
    return [Part(core, name, "weight", (table.rows, table.width), DTYPES[settings.precision]), *moments]
