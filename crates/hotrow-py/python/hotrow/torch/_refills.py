"""Noticing that a prefetched batch's tensors were refilled without PyTorch's knowledge, as through NumPy or `.data`."""

import contextlib
from collections import deque

import torch
from torch import Tensor

from hotrow import _native
from hotrow.torch._devices import checks_after_waits

_NOT_YET = 2


def contents(indices: Tensor, offsets: Tensor) -> Tensor:
    """A copy of both, on their device."""
    return torch.cat((indices, offsets) if indices.dim() == offsets.dim() == 1 else (indices.flatten(), offsets.flatten()))


class LateCheck:
    """Compares tensors on a GPU, where the host cannot learn the answer in time to look the rows up again."""

    def __init__(self, tables: _native.Tables) -> None:
        self._tables = tables
        self._answers: deque[Tensor] = deque()
        checks_after_waits.add(self)

    def compare(self, prefetched: Tensor, present: Tensor) -> Tensor:
        """Whether they differ, on their device. `check` raises once the host knows that they did."""
        differs = (prefetched != present).any()
        answer = torch.full((), _NOT_YET, dtype=torch.uint8, device="cpu", pin_memory=differs.is_cuda)
        self._answers.append(answer.copy_(differs.view(torch.uint8), non_blocking=True))
        return differs

    def check(self) -> None:
        while self._answers and (answer := self._answers[0].item()) != _NOT_YET:
            self._answers.popleft()
            if answer:
                # Its update was stopped with a gradient of NaN. A wait collects that error, which would only mislead.
                with contextlib.suppress(ValueError):
                    self._tables.skipped_ids()
                raise ValueError(
                    "`indices` or `offsets` was refilled between `prefetch` and `forward` without PyTorch's knowledge, so "
                    "that batch gave the rows of its old ids, and trained nothing; refill it with `copy_`"
                )
