"""The views through which TorchRec sees a shard. A saved copy of one has the count of steps, and loading it restores that."""

import dataclasses
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from hotrow import _native
from hotrow.torch._fetched import refuse_keyed
from hotrow.torch._live import CPU, LiveRows
from hotrow.torch._rows import Part, parts_of
from hotrow.torchrec._core import ShardCore
from hotrow.torchrec._saved_keys import Buckets, SavedKeys, ShardKeys
from hotrow.torchrec._written_rows import Unwritten, WrittenRows

# How many ids of a disk shard are listed at a time.
LISTED_IDS = 1 << 18


@dataclasses.dataclass(frozen=True)
class Stacked(Part):
    """The weights of a table's column shards on one rank, one below the other, as TorchRec's one parameter has them."""

    parts: tuple[Part, ...]

    @staticmethod
    def of(parts: list[Part]) -> Part:
        first, shape = parts[0], (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return first if len(parts) == 1 else Stacked(first.core, first.table, first.name, shape, first.dtype, tuple(parts))

    def read(self, rows: range | Tensor) -> Tensor:
        values = torch.empty(len(rows), *self.shape[1:], dtype=self.dtype, device=CPU)
        for part, is_own, ids in self._split(rows):
            values[is_own] = part.read(ids)
        return values

    def write(self, rows: range | Tensor, values: Tensor) -> None:
        for part, is_own, ids in self._split(rows):
            part.write(ids, values[is_own])

    def _split(self, rows: range | Tensor) -> Iterator[tuple[Part, Tensor, Tensor]]:
        ids = torch.arange(rows.start, rows.stop, device=CPU) if isinstance(rows, range) else rows
        for part in self.parts:
            is_own = (ids >= 0) & (ids < part.shape[0])
            yield part, is_own, ids[is_own]
            ids = ids - part.shape[0]


class ShardRows(LiveRows):
    part: Part
    # For a piece of a keyed shard that is being saved, the keys that all the pieces share.
    listed_keys: ShardKeys | None = None

    @property
    def core(self) -> ShardCore:
        return cast(ShardCore, self.part.core)

    @property
    def hotrow_steps(self) -> int:
        return self.core.step_count

    def _viewed(self, layout: Tensor, device: torch.device | None = None) -> "ShardRows":
        view = self.of(self.part, device or self.device, layout)
        view.listed_keys = self.listed_keys
        return view

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if args and isinstance(rows := args[0], ShardRows) and isinstance(rows.part, Buckets):
            to = {"device": rows.device, "dtype": rows.dtype} | (kwargs or {})
            is_moved = func is torch.ops.aten._to_copy.default and (to["device"], to["dtype"]) == (CPU, rows.dtype)
            if is_moved or func is torch.ops.aten.clone.default:
                return (rows.on_host() if is_moved else rows)._snapshot()
        return super().__torch_dispatch__(func, types, args, kwargs)

    @property
    def is_block_on_disk(self) -> bool:
        """Whether it is consecutive rows and columns of a disk shard."""
        is_block = self.numel() > 0 and self.stride() == (*self.part.shape[1:], 1) and self.row_of_each_index() is not None
        return is_block and type(self.part) is Part and self.core.by_name[self.part.table].placement == "disk"

    def written_ids(self, at_a_time: int) -> Iterator[Tensor]:
        """For a block on disk, the indices of its rows that were ever written, in ascending lists."""
        rows = self.covered_rows()
        start = rows.start
        while start < rows.stop:
            ids = torch.from_dlpack(_native.written_ids(self.core.tables, self.part.table, (start, rows.stop), at_a_time))
            yield ids - rows.start
            start = int(ids[-1]) + 1 if len(ids) == at_a_time else rows.stop

    def _unwritten(self) -> Unwritten:
        initial = self.core.by_name[self.part.table].initial if self.part.name == "weight" else None
        corner = divmod(int(self.storage_offset()), self.stride(0))
        return Unwritten.of(self.core.settings.seed or 0, initial).starting_at(*corner)

    def _snapshot(self) -> Tensor:
        if isinstance(self.part, Buckets):
            self._check_is_whole_buckets()
            return (self.listed_keys or ShardKeys(self.part)).saved(self.covered_rows(), self, self.hotrow_steps)
        snapshot = super()._snapshot()
        # An attribute is saved with its tensor, and a checkpoint with one more key would not be TorchRec's.
        vars(snapshot)["hotrow_steps"] = self.hotrow_steps
        return snapshot

    def __reduce_ex__(self, protocol: Any) -> Any:
        own = self if isinstance(self.part, Buckets) else self.on_host()
        if not own.is_block_on_disk:
            return own._snapshot().__reduce_ex__(protocol)
        ids = torch.cat([*own.written_ids(LISTED_IDS)])
        return WrittenRows.of(len(own), ids, own[ids], own._unwritten(), own.hotrow_steps).__reduce_ex__(protocol)

    def _assign(self, source: Tensor) -> None:
        if isinstance(self.part, Buckets):
            self._take_keys(self.part, source)
        elif isinstance(source, WrittenRows) and source.shape == self.shape and self.is_block_on_disk:
            self.on_host()._take_written(source)
        else:
            super()._assign(source)
        # `torch.distributed.checkpoint` passes a slice of the saved tensor.
        steps = getattr(source, "hotrow_steps", getattr(source._base, "hotrow_steps", None))
        # The count belongs with the moments, if there are any: Adam that starts afresh must count from zero.
        if steps not in (None, self.hotrow_steps) and (
            self.part.name != "weight" or len(parts_of(self.core, self.part.table)) == 1
        ):
            self.core.set_step_count(steps)

    def _check_is_whole_buckets(self) -> None:
        if self.shape[1:] != self.part.shape[1:] or not self.is_contiguous():
            refuse_keyed(self)

    def _starts_load(self) -> bool:
        """Whether a keyed shard is to lose its own keys before it takes those that are copied into this view."""
        if len(self) != self.part.shape[0]:
            refuse_keyed(self)
        return True

    def _take_keys(self, part: Buckets, source: Tensor) -> None:
        self._check_is_whole_buckets()
        if isinstance(source, ShardRows) and source._identity() == self._identity():
            return
        saved = source._snapshot() if isinstance(source, ShardRows) and source.part.is_keyed else source
        if not isinstance(saved, SavedKeys) or saved.shape != self.shape:
            raise ValueError(f"{part.table!r} is keyed, so it loads only what a keyed table of its shape has saved")
        if self.numel():
            saved.add_to(part, self.covered_rows().start, self._starts_load())

    def _take_written(self, source: WrittenRows) -> None:
        """Loads saved rows into a disk shard, and writes no row that neither side has written."""
        if source.unwritten != (own := self._unwritten()) and len(source.ids) < len(source):
            raise ValueError(
                f"the rows of {self.part.table!r} that were never written are {source.unwritten} in the checkpoint, and "
                f"{own} here; build the table as it was built then, or load it into a table that is not on disk"
            )
        for ids in self.written_ids(LISTED_IDS):
            stale = ids[~torch.isin(ids, source.ids)]
            self[stale] = source.unwritten.read(stale, source.rows).to(self.dtype)
        self[source.ids] = source.rows.to(self.dtype)
