"""What the native module needs of PyTorch, to use its tensors in place and write results straight into its memory.

The native module handles the usual tensor by itself, and calls the functions here for the others.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.dlpack import to_dlpack

from hotrow import _native
from hotrow.torch._devices import GPU_BACKEND, check_is_supported, operator_device

Capsule: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels load and store this many bytes at once.
ALIGNMENT = 16
# The types that can be lent as they are. Another subclass may have no memory of its own, whatever its `data_ptr` says.
_PLAIN = Tensor, torch.nn.Parameter
_LIBRARIES = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}
# PyTorch is removing TorchScript.
_is_jit_tracing = getattr(torch._C, "_is_tracing", bool)


def uncompiled(function: Function) -> Function:
    """Hides `function` from `torch.compile`, which cannot follow a call into the native module."""
    return cast(Function, torch.compiler.disable(function))


def _is_dense(tensor: Tensor) -> bool:
    if type(tensor) not in _PLAIN:
        return False
    address = tensor.data_ptr()
    return bool(address and not address % ALIGNMENT and tensor.is_contiguous() and not tensor.is_neg())


def dense_capsule(tensor: Tensor, dtype: torch.dtype | None = None, may_copy: bool = True) -> Capsule:
    """Lends `tensor` if kernels can read it where it is, or else an aligned, contiguous copy of type `dtype`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"hotrow was given {type(tensor).__name__} where it needs a tensor")
    check_is_supported(tensor.device)
    if may_copy and not (dtype in (None, tensor.dtype) and _is_dense(tensor)):
        tensor = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device).copy_(tensor.detach())
    return to_dlpack(tensor)


def lend_from_host(tensor: Tensor) -> Capsule:
    """Lends `tensor` for the host to read, copying it from a GPU if need be."""
    return dense_capsule(tensor.cpu())


def keep_for_stream(tensor: Tensor) -> Tensor:
    """Stops PyTorch from reusing the memory of `tensor`, if it is freed, until the current stream has run its work so far."""
    if tensor.is_cuda and type(tensor) in _PLAIN:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor


class Hooks:
    """The native module reads these attributes once."""

    plain_types = _PLAIN
    # Each says whether something of PyTorch's would see an operator that went through its dispatcher.
    observers = (
        torch._C._len_torch_dispatch_stack,
        torch._C._is_torch_function_mode_enabled,
        torch._C._are_functorch_transforms_active,
        torch._C._autograd._profiler_enabled,
        _is_jit_tracing,
    )
    gpu_backend = GPU_BACKEND
    dtypes = torch.float32, torch.float16, torch.bfloat16, torch.int64
    library = Path(torch.__file__).with_name("lib") / _LIBRARIES.get(sys.platform, "libtorch_cpu.so")
    wrap_tensors = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
    # A build of PyTorch for the CPU lacks these two, and has no tensor that would need them.
    is_capturing = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)
    raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    dense_capsule = staticmethod(dense_capsule)
    operator_device = staticmethod(operator_device)

    @staticmethod
    def refuse_tracing() -> None:
        if _is_jit_tracing() or get_proxy_mode() is not None:
            raise NotImplementedError("of hotrow, only `torch.ops.hotrow` can be traced")

    @staticmethod
    @functools.lru_cache
    def stream_at(index: int, handle: int) -> torch.cuda.Stream:
        """The current stream of GPU `index`, cached under its raw `handle`. PyTorch would build a new object each time."""
        return torch.cuda.current_stream(index)

    @staticmethod
    def padded_result(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None) -> Tensor:
        """Allocates a tensor whose storage is padded to a multiple of `ALIGNMENT`."""
        count, dtype = math.prod(shape), dtype or like.dtype
        return torch.empty(count + -count % (ALIGNMENT // dtype.itemsize), dtype=dtype, device=like.device).resize_(shape)


_native.set_hooks(Hooks)
