"""How a keyed shard is saved: as the keys in a range of buckets, with all that the table has of them.

Checkpoints name `rebuild`, so its name and its record are a format. docs/formats.md describes it.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from hotrow import _native
from hotrow.torch._lending import lend_from_host
from hotrow.torch._live import CPU
from hotrow.torch._rows import Part, parts_of
from hotrow.torchrec._buckets import buckets_of

VERSION = 1
aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Buckets(Part):
    """What TorchRec takes for a keyed shard's weights, or for one of its moments. It has a row for each bucket."""

    first: int
    # The buckets of the whole table.
    all: int


def _blank(shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty((), dtype=dtype, device=device).expand(shape)


class ShardKeys:
    """A shard's keys as they are now, in the order of their buckets. They are listed when first needed."""

    def __init__(self, part: Buckets) -> None:
        self._part = part

    @functools.cached_property
    def _listed(self) -> tuple[Tensor, Tensor]:
        """Each key's bucket within the shard, and its key, count and age. The weights have all, so a moment has none."""
        part, keys = self._part, torch.empty(0, dtype=torch.int64, device="cpu")
        keys = torch.from_dlpack(_native.described_keys(part.core.tables, part.table)) if part.name == "weight" else keys
        buckets, order = (buckets_of(keys[::3], part.all) - part.first).sort()
        if len(buckets) and not (buckets[0] >= 0 and buckets[-1] < part.shape[0]):
            raise ValueError(f"shard {part.table!r} has been given keys that belong to another, and would lose them")
        return buckets, keys.view(-1, 3)[order]

    def piece_ends(self, piece_bytes: int) -> list[int]:
        """Where to cut the shard's buckets, so that each piece has about `piece_bytes` to save."""
        key_bytes = sum(each.dtype.itemsize * (each.shape[1:] or (1,))[0] for each in self._parts) + 2 * torch.int64.itemsize
        starts = self._listed[0][:: max(piece_bytes // key_bytes, 1)][1:].unique()
        return [*starts[starts > 0].tolist(), self._part.shape[0]]

    @property
    def _parts(self) -> list[Part]:
        return parts_of(self._part.core, self._part.table)

    def saved(self, buckets: range, like: Tensor, steps: int) -> "SavedKeys":
        first, end = torch.searchsorted(self._listed[0], torch.tensor([buckets.start, buckets.stop], device="cpu")).tolist()
        keys = self._listed[1][first:end]
        keys = keys[keys[:, 0].argsort()]
        ids, _, ages = keys[keys[:, 1] == 0].T.contiguous()
        tensors = {"ids": ids.clone(), "ages": ages.clone(), "waiting": keys[keys[:, 1] > 0]}
        tensors |= {part.name: part.read(ids).view(len(ids), *part.shape[1:] or [1]) for part in self._parts}
        first_bucket = self._part.first + buckets.start
        return SavedKeys.of(like, first_bucket, self._part.all, tensors if self._part.name == "weight" else {}, steps)


class SavedKeys(Tensor):
    """A tensor that stands for a range of buckets. It can only be sliced and copied."""

    first: int
    buckets: int
    # The tensors of a keyed table's state, by their last name. Those that stand for a moment have none.
    tensors: dict[str, Tensor]
    hotrow_steps: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(like: Tensor, first: int, buckets: int, tensors: dict[str, Tensor], steps: int) -> "SavedKeys":
        """It has the shape, type and device of `like`, but its tensors are on the CPU."""
        own: SavedKeys = Tensor._make_wrapper_subclass(SavedKeys, like.shape, dtype=like.dtype, device=like.device)
        own.first, own.buckets, own.tensors, own.hotrow_steps = first, buckets, tensors, steps
        return own

    def _sliced(self, dim: int, start: int | None, end: int | None) -> "SavedKeys":
        kept, tensors = range(self.shape[dim])[start:end], self.tensors
        if len(kept) == self.shape[dim]:
            return SavedKeys.of(self, self.first, self.buckets, tensors, self.hotrow_steps)
        if dim % self.dim():
            raise NotImplementedError("a keyed table cannot be sharded by columns")

        def is_kept(keys: Tensor) -> Tensor:
            buckets = buckets_of(keys, self.buckets) - self.first
            return (buckets >= kept.start) & (buckets < kept.stop)

        if tensors:
            rows, waiting = is_kept(tensors["ids"]), is_kept(tensors["waiting"][:, 0])
            tensors = {name: each[waiting if name == "waiting" else rows] for name, each in tensors.items()}
        like = _blank((len(kept), *self.shape[1:]), self.dtype, self.device)
        return SavedKeys.of(like, self.first + kept.start, self.buckets, tensors, self.hotrow_steps)

    def add_to(self, part: Buckets, first: int, replaces: bool) -> None:
        """Loads the keys into a shard, from its bucket `first` on. If it `replaces`, the shard loses all its own."""
        if (self.first, self.buckets) != (part.first + first, part.all):
            raise ValueError(
                f"the keys were saved from other buckets than those of {part.table!r}; `num_embeddings` must stay"
            )
        if part.name != "weight":
            return
        tensors = {name: self.tensors[name] for name in ("ids", "ages", "waiting")}
        weights, *moments = parts_of(part.core, part.table)
        tensors["weight"] = self.tensors["weight"].to(weights.dtype)
        shapes = {each.name: (len(tensors["ids"]), *(each.shape[1:] or [1])) for each in moments}
        # The state of another optimizer is of no use.
        is_ours = shapes == {name: each.shape for name, each in self.tensors.items() if name.endswith("_moment")}
        tensors |= {
            name: self.tensors[name] if is_ours else torch.zeros(shape, dtype=torch.float32, device="cpu")
            for name, shape in shapes.items()
        }
        lent = {f"{part.table}.{name}": lend_from_host(each) for name, each in tensors.items()}
        _native.add_keys(part.core.tables, part.table, lent, replaces)
        part.core.changes += 1

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if (outcome := func.decompose(*args, **kwargs or {})) is not NotImplemented:
            return outcome
        if func in (aten.detach.default, aten.alias.default, aten.clone.default):
            return args[0]._sliced(0, None, None)
        if func is aten.is_pinned.default:
            return False
        # An asynchronous save makes a blank tensor for each shard, and copies the shard into it.
        if func is aten.zeros_like.default:
            return SavedKeys.of(_blank(args[0].shape, args[0].dtype, CPU), 0, 0, {}, 0)
        is_filled = func is aten.copy_.default and isinstance(args[0], SavedKeys) and args[0].shape == args[1].shape
        if is_filled and isinstance(source := args[1].clone(), SavedKeys):
            vars(args[0]).update(vars(source))
            return args[0]
        if func is aten.slice.Tensor and args[4:] in ((), (1,)):
            return SavedKeys._sliced(*args[:4], *(None, 0, None, None)[len(args) :])
        raise NotImplementedError(
            f"{func} cannot work on the saved keys of a keyed table, which load only into a table that its sharder has as `keyed`"
        )

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"SavedKeys({len(self.tensors.get('ids', ()))} in shape={list(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: object) -> "SavedKeys":
        return self._sliced(0, None, None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        place = {"shape": [*self.shape], "dtype": self.dtype, "first": self.first, "buckets": self.buckets}
        return rebuild, ({"version": VERSION, "steps": self.hotrow_steps, "tensors": self.tensors} | place,)


def rebuild(record: dict[str, Any]) -> SavedKeys:
    if record["version"] != VERSION:
        raise ValueError(
            f"the saved keys have version {record['version']}, and this release of hotrow reads version {VERSION}"
        )
    tensors = {name: each.cpu() for name, each in record["tensors"].items()}
    return SavedKeys.of(
        _blank(record["shape"], record["dtype"], CPU), record["first"], record["buckets"], tensors, record["steps"]
    )


torch.serialization.add_safe_globals([rebuild])
