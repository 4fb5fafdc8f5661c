"""`torch.distributed.checkpoint` saves one rank's copy of each key. This refuses copies that differ."""

import dataclasses
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.planner_helpers import _create_write_item_for_tensor

from hotrow.torch import _state


class Claim(MetadataIndex):
    """A rank's key, with a checksum. The coordinator compares equal keys when it drops their copies."""

    rank: int | None = None
    checksum = 0

    def __eq__(self, other: object) -> bool:
        is_same_key = isinstance(other, MetadataIndex) and (self.fqn, self.offset) == (other.fqn, other.offset)
        is_rival = isinstance(other, Claim) and None not in (self.rank, other.rank) and self.rank != other.rank
        if is_same_key and is_rival and isinstance(other, Claim) and self.checksum != other.checksum:
            raise ValueError(
                f"ranks {self.rank} and {other.rank} have different values for `{self.fqn}`, and only one would be saved; "
                "give each rank's tables their own `table_names`"
            )
        return is_same_key

    __hash__ = MetadataIndex.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        """The coordinator's copies, which have no rank, end in the checkpoint. That must open without hotrow."""
        if self.rank is None:
            return MetadataIndex, (self.fqn, self.offset, self.index)
        return Claim, (self.fqn, self.offset, self.index), vars(self)


def write_item(key: str, tensor: Tensor) -> WriteItem:
    item = _create_write_item_for_tensor(key, tensor)
    # Ranks may differ in a module's scalars, of which each table has its own copy.
    if _state.count_ranks() == 1 or not tensor.dim():
        return item
    claim = Claim(key, item.index.offset)
    checksum = zlib.crc32(tensor.detach().flatten().view(torch.uint8).numpy().data) if tensor.numel() else 0
    vars(claim).update(rank=torch.distributed.get_rank(), checksum=checksum)
    return dataclasses.replace(item, index=claim)
