"""Lending tensors to the native module, which also writes its results into PyTorch's own memory."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

Capsule: TypeAlias = Any

# Kernels load and store this many bytes at once.
ALIGNMENT = 16


def _dense(tensor: Tensor) -> Tensor:
    """The tensor itself, unless kernels cannot read it where it is."""
    address = tensor.data_ptr()
    if address and not address % ALIGNMENT and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def lend_from_host(tensor: Tensor) -> Capsule:
    """For the host to read, wherever it is now."""
    return to_dlpack(_dense(tensor.cpu()))


class Call:
    """The tensors of one native call, which are on `device`. On a GPU, the work goes on the current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.stream: int | None = None if self._stream is None else self._stream.cuda_stream

    def lend(self, tensor: Tensor) -> Capsule:
        tensor = _dense(tensor)
        if self._stream is not None and tensor.is_cuda:
            # If it is freed, PyTorch will not reuse its memory until the stream has run the call.
            tensor.record_stream(self._stream)
        return to_dlpack(tensor)

    def lend_any(self, tensor: Tensor | None) -> Capsule | None:
        return None if tensor is None else self.lend(tensor)

    def result(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Capsule]:
        """Room for a result. It belongs to the current stream, as that of any operator does."""
        count = math.prod(shape)
        spare = -count % (ALIGNMENT // dtype.itemsize)
        if spare:
            tensor = torch.empty(count + spare, dtype=dtype, device=self._device).resize_(shape)
        else:
            # Parsing a list of lengths would take as long as the allocation.
            tensor = torch.empty(*shape, dtype=dtype, device=self._device)
        return tensor, to_dlpack(tensor)
