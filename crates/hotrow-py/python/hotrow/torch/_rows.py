"""Reading and writing one part of a table's rows: their weights, or a moment."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from hotrow import _native
from hotrow.torch._lending import Capsule, lend_from_host


def _lend_rows(rows: range | Tensor) -> tuple[int, int] | Capsule:
    if isinstance(rows, range):
        return rows.start, rows.stop
    if rows.dtype not in (torch.int32, torch.int64) or rows.dim() != 1:
        raise TypeError(f"`ids` is {rows.dtype} in {rows.dim()} dimensions, and must be int32 or int64 in one")
    return lend_from_host(rows.long())


@dataclass(frozen=True)
class Part:
    tables: _native.Tables
    table: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, rows: range | Tensor) -> Tensor:
        """Their newest values, on the CPU."""
        lent, values = _lend_rows(rows), torch.empty(len(rows), *self.shape[1:], dtype=self.dtype, device="cpu")
        _native.read_rows(self.tables, self.table, self.name, lent, to_dlpack(values))
        return values

    def write(self, rows: range | Tensor, values: Tensor) -> None:
        lent, given, needed = _lend_rows(rows), list(values.shape), [len(rows), *self.shape[1:]]
        if given != needed:
            raise ValueError(f"the tensor has shape {given}, and those rows of table {self.table!r} have {needed}")
        if values.is_complex():
            raise TypeError(f"the tensor is {values.dtype}, and must be real")
        values = values.detach().cpu()
        lent_values = lend_from_host(values if values.dtype == self.dtype else values.float())
        _native.write_rows(self.tables, self.table, self.name, lent, lent_values)

    def reset(self, ids: Tensor) -> None:
        """Zeroes this part, and all the optimizer state."""
        self.write(ids, torch.zeros(len(ids), *self.shape[1:], device="cpu"))
        _native.reset_rows(self.tables, self.table, _lend_rows(ids))
