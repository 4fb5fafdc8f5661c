"""Has `torch.distributed.checkpoint` save a table's shards in pieces of bounded size, and load them in place."""

import itertools
import math
import types
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.planner_helpers import _create_write_item_for_shard

from hotrow.torch._distributed import metadata_being_loaded
from hotrow.torch._live import CPU
from hotrow.torchrec._core import ShardCore
from hotrow.torchrec._saved_keys import Buckets, ShardKeys
from hotrow.torchrec._views import ShardRows

PIECE_BYTES = 32 << 20

# For each set of tables, the latest load, and how many elements of each of their parts it has yet to bring.
_awaited: weakref.WeakKeyDictionary[ShardCore, tuple[object, dict[str, int]]] = weakref.WeakKeyDictionary()


class _LoadingRows(ShardRows):
    """The target of a load. Its tables count as half-written from the first piece to the last."""

    def expect(self, load: object) -> None:
        if self.core not in _awaited or _awaited[self.core][0] is not load:
            _awaited[self.core] = load, {}
        _awaited[self.core][1][self.part.key] = self.numel()

    def _starts_load(self) -> bool:
        return _awaited[self.core][1].get(self.part.key) == math.prod(self.part.shape)

    def _assign(self, source: Tensor) -> None:
        super()._assign(source)
        awaited, key = _awaited[self.core][1], self.part.key
        if (left := awaited.pop(key, 0) - self.numel()) > 0:
            awaited[key] = left
        self.core.note_load([f"{key} has not been loaded" for key in awaited])


def _piece_ends(shard: ShardRows) -> list[int]:
    """Where to cut a shard, so that each piece has about `PIECE_BYTES` to save."""
    each = max(PIECE_BYTES // (math.prod(shard.shape[1:]) * shard.itemsize + torch.int64.itemsize), 1)
    if shard.is_block_on_disk:
        ends = [int(ids[-1]) + 1 for ids in shard.written_ids(each) if len(ids)][:-1]
    else:
        ends = [*range(each, len(shard), each)]
    return [*ends, len(shard)]


def _plan_save(sharded: Any, key: str, _: object) -> list[WriteItem]:
    items, sharded._planned = [], {}
    for shard in sharded.local_shards():
        rows, (first_row, *first_column) = shard.tensor.on_host(), shard.metadata.shard_offsets
        keys = ShardKeys(rows.part) if isinstance(rows.part, Buckets) else None
        for start, end in itertools.pairwise([0, *(keys.piece_ends(PIECE_BYTES) if keys else _piece_ends(rows))]):
            corner, piece = [first_row + start, *first_column], rows[start:end]
            piece.listed_keys = keys
            # An empty shard has the same corner as its neighbour, and only one of the two would be saved.
            if piece.numel():
                sharded._planned[torch.Size(corner)] = piece
                items.append(_create_write_item_for_shard(key, sharded, ShardMetadata(corner, [*piece.shape])))
    return items


def _plan_load(sharded: Any) -> list[ChunkStorageMetadata]:
    # Each shard is one target. The reader would read a saved piece again for every target that it overlaps.
    sharded._planned = {
        torch.Size(shard.metadata.shard_offsets): _LoadingRows.of(shard.tensor.part, CPU, shard.tensor._layout())
        for shard in sharded.local_shards()
        if shard.tensor.numel()
    }
    for target in sharded._planned.values():
        target.expect(metadata_being_loaded())
    return [ChunkStorageMetadata(corner, target.shape) for corner, target in sharded._planned.items()]


def _find_planned(sharded: Any, index: MetadataIndex) -> Tensor:
    piece: Tensor = sharded._planned[index.offset]
    return piece


def save_in_pieces(sharded: ShardedTensor) -> None:
    """Gives a sharded tensor of hotrow's views the methods that the default planners look for."""
    methods: dict[str, Any] = {
        "__create_write_items__": _plan_save,
        "__create_chunk_list__": _plan_load,
        "__get_tensor_shard__": _find_planned,
    }
    vars(sharded).update({name: types.MethodType(method, sharded) for name, method in methods.items()})
