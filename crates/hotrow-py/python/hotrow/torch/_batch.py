"""One batch in FBGEMM's terms, and the batches that have been prefetched."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hotrow import _native
from hotrow.torch._lending import Call, Capsule
from hotrow.torch._settings import not_negative

MOST_PREFETCHED = 100
# With more than this many waiting, a forward pass that matches none takes it that the oldest will never come.
USUAL_PREFETCHED = 2


class Batch(NamedTuple):
    samples: int | list[int]
    indices: Tensor
    offsets: Tensor
    weights: Tensor | None

    def lend(self, call: Call) -> tuple[int | list[int], Capsule, Capsule, Capsule | None]:
        return self.samples, call.lend(self.indices), call.lend(self.offsets), call.lend_any(self.weights, torch.float32)

    def pooled_shape(self, widths: list[int]) -> tuple[int, ...]:
        if isinstance(self.samples, int):
            return self.samples, sum(widths)
        return (sum(samples * width for samples, width in zip(self.samples, widths)),)

    def feature_of_each_id(self, features: int) -> Tensor:
        """Without waiting for a GPU, unless the features differ in their samples."""
        offsets = self.offsets.flatten()
        if isinstance(self.samples, int):
            first_bags = torch.arange(1, features, device=offsets.device) * self.samples
        else:
            first_bags = torch.tensor(self.samples[:-1], dtype=torch.int64, device=offsets.device).cumsum(0)
        positions = torch.arange(self.indices.numel(), dtype=offsets.dtype, device=offsets.device)
        return torch.bucketize(positions, offsets[first_bags], right=True)


def samples_of(offsets: Tensor, features: int, per_rank: Sequence[Sequence[int]] | None) -> int | list[int]:
    if per_rank is None:
        # Rounding up, so that the error for a missing last offset asks for one more.
        return (offsets.numel() + features - 2) // features if offsets.numel() else 0
    name = "batch_size_per_feature_per_rank"
    if len(per_rank) != features or len({len(ranks) for ranks in per_rank}) != 1:
        raise ValueError(f"`{name}` must have {features} lists, one for each feature, all of one length")
    return [sum(not_negative(name, samples) for samples in ranks) for ranks in per_rank]


def rank_by_rank(output: Tensor, widths: list[int], per_rank: Sequence[Sequence[int]]) -> Tensor:
    """From the order feature, rank, sample to FBGEMM's rank, feature, sample."""
    ranks = len(per_rank[0])
    if ranks <= 1:
        return output
    pieces = output.split([samples * width for counts, width in zip(per_rank, widths) for samples in counts])
    return torch.cat([piece for rank in range(ranks) for piece in pieces[rank::ranks]])


class Waiting(NamedTuple):
    prefetched: _native.Prefetched
    is_trainable: bool
    identity: object
    # Keeps other tensors from getting the addresses in `identity`.
    batch: Batch
    # A copy of its ids and offsets.
    contents: Tensor

    def serves(self, batch: Batch, is_trainable: bool) -> bool:
        """Whether it can stand for a batch of the same identity. Inference tensors do not count their changes."""
        is_same = batch.weights is None and not (batch.indices.is_inference() or batch.offsets.is_inference())
        return is_same and self.is_trainable >= is_trainable and not self.prefetched.is_spent


def _identity(batch: Batch) -> object:
    def of(tensor: Tensor) -> object:
        place = tensor.data_ptr() if type(tensor) is Tensor else (id(tensor),)
        version = None if tensor.is_inference() else tensor._version
        return place, version, tensor.device, tensor.dtype, tensor.shape, tensor.stride()

    return batch.samples, of(batch.indices), of(batch.offsets)


class Queue:
    """Prefetched batches, oldest first. A forward pass gets only one that has its own tensors, unchanged."""

    def __init__(self) -> None:
        self._waiting: list[Waiting] = []

    def check_room(self) -> None:
        self._waiting = [waiting for waiting in self._waiting if not waiting.prefetched.is_spent]
        if len(self._waiting) >= MOST_PREFETCHED:
            raise RuntimeError(f"{MOST_PREFETCHED} prefetched batches are waiting for `forward`, which is the limit")

    def add(self, batch: Batch, prefetched: _native.Prefetched, is_trainable: bool, contents: Tensor) -> None:
        self._waiting.append(Waiting(prefetched, is_trainable, _identity(batch), batch, contents))

    def take(self, batch: Batch) -> Waiting | None:
        if not self._waiting:
            return None
        identity = _identity(batch)
        for place, waiting in enumerate(self._waiting):
            if waiting.identity == identity:
                del self._waiting[: place + 1]
                return waiting
        if len(self._waiting) > USUAL_PREFETCHED:
            del self._waiting[0]
        return None
