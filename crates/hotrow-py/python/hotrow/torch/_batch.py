"""One batch in FBGEMM's terms, and the batches that have been prefetched."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hotrow import _native
from hotrow.torch._settings import not_negative

MOST_PREFETCHED = 100
# When `forward` matches no prefetched batch and more than this many are waiting, the oldest is dropped as abandoned.
USUAL_PREFETCHED = 2


class Batch(NamedTuple):
    samples: int | list[int]
    indices: Tensor
    # Without them, each id is a bag.
    offsets: Tensor | None
    weights: Tensor | None

    def id_tensors(self) -> tuple[Tensor, ...]:
        return (self.indices,) if self.offsets is None else (self.indices, self.offsets)

    def pooled_shape(self, widths: list[int]) -> tuple[int, ...]:
        if not isinstance(self.samples, list):
            return self.samples, sum(widths)
        return (sum(samples * width for samples, width in zip(self.samples, widths)),)

    def feature_of_each_id(self, offsets: Tensor, features: int) -> Tensor:
        """The feature that each id belongs to. It waits for a GPU only if the features have different batch sizes."""
        offsets = offsets.flatten()
        if not isinstance(self.samples, list):
            first_bags = torch.arange(1, features, device=offsets.device) * self.samples
        else:
            first_bags = torch.tensor(self.samples[:-1], dtype=torch.int64, device=offsets.device).cumsum(0)
        positions = torch.arange(self.indices.numel(), dtype=offsets.dtype, device=offsets.device)
        return torch.bucketize(positions, offsets[first_bags], right=True)


def samples_of(offsets: Tensor, features: int, per_rank: Sequence[Sequence[int]] | None) -> int | list[int]:
    """The batch size: one number for all the features, or with `per_rank` a number for each."""
    if per_rank is None:
        # Rounding up, so that the error for a missing last offset asks for one more.
        return (offsets.numel() + features - 2) // features if offsets.numel() else 0
    name = "batch_size_per_feature_per_rank"
    if len(per_rank) != features or len({len(ranks) for ranks in per_rank}) != 1:
        raise ValueError(f"`{name}` must have {features} lists, one for each feature, all of one length")
    return [sum(not_negative(name, samples) for samples in ranks) for ranks in per_rank]


def rank_by_rank(output: Tensor, widths: list[int], per_rank: Sequence[Sequence[int]]) -> Tensor:
    """Reorders a flat output from feature, rank, sample to FBGEMM's order: rank, feature, sample."""
    ranks = len(per_rank[0])
    if ranks <= 1:
        return output
    slices = output.split([samples * width for counts, width in zip(per_rank, widths) for samples in counts])
    return torch.cat([each for rank in range(ranks) for each in slices[rank::ranks]])


class Waiting(NamedTuple):
    """A prefetched batch that is waiting for its `forward`."""

    prefetched: _native.Prefetched
    is_trainable: bool
    identity: object
    # Keeps other tensors from getting the addresses in `identity`.
    batch: Batch
    # A copy of the ids and offsets as they were prefetched, to detect that they have been overwritten.
    contents: Tensor

    def serves(self, batch: Batch, is_trainable: bool, needs_same_purpose: bool) -> bool:
        """Whether this prefetch can be used for `batch`, whose tensors have the same identity.

        Inference tensors never qualify: they have no version counter, so a change would not show in their identity.
        """
        is_same = batch.weights is None and not any(map(Tensor.is_inference, batch.id_tensors()))
        has_purpose = self.is_trainable == is_trainable or (self.is_trainable and not needs_same_purpose)
        return is_same and has_purpose and not self.prefetched.is_spent


def identity_of(tensor: Tensor) -> object:
    """A value that is equal for two tensors if they are the same memory, and PyTorch has seen no change to it."""
    address = tensor.data_ptr() if type(tensor) is Tensor else (id(tensor),)
    version = None if tensor.is_inference() else tensor._version
    return address, version, tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _identity(batch: Batch) -> object:
    return batch.samples, *map(identity_of, batch.id_tensors())


class Queue:
    """Prefetched batches, oldest first. A forward pass gets one only if it passes the same tensors, unchanged."""

    def __init__(self) -> None:
        self._waiting: list[Waiting] = []

    def check_room(self) -> None:
        self._waiting = [waiting for waiting in self._waiting if not waiting.prefetched.is_spent]
        if len(self._waiting) >= MOST_PREFETCHED:
            raise RuntimeError(f"{MOST_PREFETCHED} prefetched batches are waiting for `forward`, which is the limit")

    def add(self, batch: Batch, prefetched: _native.Prefetched, is_trainable: bool, contents: Tensor) -> None:
        self._waiting.append(Waiting(prefetched, is_trainable, _identity(batch), batch, contents))

    def take(self, batch: Batch) -> Waiting | None:
        """Removes and returns the prefetch of `batch`, if there is one, and drops all older prefetches."""
        if not self._waiting:
            return None
        identity = _identity(batch)
        for position, waiting in enumerate(self._waiting):
            if waiting.identity == identity:
                del self._waiting[: position + 1]
                return waiting
        if len(self._waiting) > USUAL_PREFETCHED:
            del self._waiting[0]
        return None
