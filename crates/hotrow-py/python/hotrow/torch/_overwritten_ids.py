"""Detecting that a prefetched batch's ids were overwritten without PyTorch's knowledge, as through NumPy or `.data`."""

import contextlib
from collections import deque

import torch
from torch import Tensor

from hotrow.torch._batch import Batch
from hotrow.torch._core import Core
from hotrow.torch._devices import checks_after_waits
from hotrow.torch._lending import keep_for_stream

_NOT_YET = 2


def contents(batch: Batch) -> Tensor:
    """Returns a copy of a batch's ids and offsets in one flat tensor, on their device."""
    # Offsets on another device are left for the prefetch to refuse.
    return torch.cat([each.flatten() for each in batch.id_tensors() if each.device == batch.indices.device])


class LateCheck:
    """Compares a batch's ids with the prefetched ones on a GPU.

    The host learns the answer too late to look the rows up again, so a difference is raised as an error by a later call.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        self._answers: deque[Tensor] = deque()
        checks_after_waits.add(self)

    def compare(self, prefetched: Tensor, batch: Batch) -> Tensor:
        """Returns whether the ids differ, as a flag on their device, and starts to copy that flag to the host."""
        for tensor in batch.id_tensors():
            keep_for_stream(tensor)
        differs = (prefetched != contents(batch)).any()
        answer = torch.full((), _NOT_YET, dtype=torch.uint8, device="cpu", pin_memory=differs.is_cuda)
        self._answers.append(answer.copy_(differs.view(torch.uint8), non_blocking=True))
        return differs

    def check(self) -> None:
        """Raises if a comparison that has finished found a difference. Otherwise it does not wait."""
        while self._answers and (answer := self._answers[0].item()) != _NOT_YET:
            self._answers.popleft()
            if answer:
                # The batch's update was blocked with a NaN gradient. Wait, and drop that error, which would only mislead.
                with contextlib.suppress(ValueError):
                    self._core.tables.wait()
                raise ValueError(
                    "`indices` or `offsets` was overwritten between `prefetch` and `forward` without PyTorch's knowledge, so "
                    "that batch gave the rows of its old ids, and trained nothing; overwrite it with `copy_`"
                )
