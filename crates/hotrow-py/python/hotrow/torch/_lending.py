"""Lending tensors to the native module, which also writes its results into PyTorch's own memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.dlpack import to_dlpack

from hotrow.torch._devices import GPU_BACKEND

Capsule: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels load and store this many bytes at once.
ALIGNMENT = 16
# PyTorch is removing TorchScript.
_is_jit_tracing = getattr(torch.jit, "is_tracing", lambda: False)


def uncompiled(function: Function) -> Function:
    """Keeps out `torch.compile`, which would not know that the native module writes a result."""
    return cast(Function, torch.compiler.disable(function))


def _is_plain(tensor: Tensor) -> bool:
    """A subclass may have no memory of its own, whatever its address says."""
    return type(tensor) is Tensor or type(tensor) is torch.nn.Parameter


def _dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The tensor itself, unless kernels cannot read it where it is."""
    if _is_plain(tensor) and dtype in (None, tensor.dtype):
        address = tensor.data_ptr()
        if address and not address % ALIGNMENT and tensor.is_contiguous() and not tensor.is_neg():
            return tensor
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device).copy_(tensor.detach())


def lend_from_host(tensor: Tensor) -> Capsule:
    """For the host to read, wherever it is now."""
    return to_dlpack(_dense(tensor.cpu()))


class Call:
    """The tensors of one native call, which are on `device`. On a GPU, the work goes on the current stream.

    Whatever makes one is `uncompiled`.
    """

    def __init__(self, device: torch.device) -> None:
        if _is_jit_tracing() or get_proxy_mode() is not None:
            raise NotImplementedError("of hotrow, only `torch.ops.hotrow` can be traced")
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self.stream: tuple[str, int, int] | None = None
        if device.type == "cuda":
            # The driver's error would come too late, and leave the tables unusable.
            if torch.cuda.is_current_stream_capturing():
                raise NotImplementedError("a CUDA graph cannot capture hotrow's work")
            self._stream = torch.cuda.current_stream(device)
            self.stream = GPU_BACKEND, device.index, self._stream.cuda_stream

    def lend(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Capsule:
        if self._stream is not None and _is_plain(tensor) and tensor.is_cuda:
            # If it is freed, PyTorch will not reuse its memory until the stream has run the call, or copied it.
            tensor.record_stream(self._stream)
        return to_dlpack(_dense(tensor, dtype))

    def lend_any(self, tensor: Tensor | None, dtype: torch.dtype | None = None) -> Capsule | None:
        return None if tensor is None else self.lend(tensor, dtype)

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
