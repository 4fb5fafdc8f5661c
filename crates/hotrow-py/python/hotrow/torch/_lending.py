"""Lending tensors to the native module, which also writes its results into PyTorch's own memory."""

import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import repeat, starmap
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
# A subclass may have no memory of its own, whatever its address says.
_PLAIN = frozenset((Tensor, torch.nn.Parameter))
# PyTorch is removing TorchScript.
_is_jit_tracing = getattr(torch.jit, "is_tracing", lambda: False)
_modes_in_force = torch._C._len_torch_dispatch_stack


def uncompiled(function: Function) -> Function:
    """Keeps out `torch.compile`, which would not know that the native module writes a result."""
    return cast(Function, torch.compiler.disable(function))


def is_eager(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing would see an operator on them, so that its kernel may be called directly."""
    return not torch.compiler.is_compiling() and not _modes_in_force() and _PLAIN.issuperset(map(type, tensors))


def _dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The tensor itself, unless kernels cannot read it where it is."""
    if type(tensor) in _PLAIN and dtype in (None, tensor.dtype):
        address = tensor.data_ptr()
        if address and not address % ALIGNMENT and tensor.is_contiguous() and not tensor.is_neg():
            return tensor
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device).copy_(tensor.detach())


def _are_dense(tensors: Sequence[Tensor]) -> bool:
    """Whether `_dense` would return each as it is, in half the time."""
    if not _PLAIN.issuperset(map(type, tensors)):
        return False
    addresses = [*map(Tensor.data_ptr, tensors)]
    is_aligned = all(addresses) and not math.gcd(*addresses) % ALIGNMENT
    return is_aligned and all(map(Tensor.is_contiguous, tensors)) and not any(map(Tensor.is_neg, tensors))


def lend_from_host(tensor: Tensor) -> Capsule:
    """For the host to read, wherever it is now."""
    return to_dlpack(_dense(tensor.cpu()))


@functools.lru_cache
def _blocks_for(shapes: tuple[Sequence[int], ...]) -> tuple[list[tuple[tuple[int, ...], list[int]]], list[int]]:
    """For each shape of row, that of a block and the rows of its pieces. And which of all the pieces has each shape."""
    places = defaultdict(list)
    for place, shape in enumerate(shapes):
        places[shape[1:]].append(place)
    rows = {row: [shapes[place][0] for place in each] for row, each in places.items()}
    in_blocks = [place for each in places.values() for place in each]
    return [((sum(each), *row), each) for row, each in rows.items()], sorted(range(len(shapes)), key=in_blocks.__getitem__)


@functools.lru_cache
def _stream_at(index: int, handle: int) -> torch.cuda.Stream:
    """The current stream of GPU `index`, which has that handle. PyTorch would build it anew for each call."""
    return torch.cuda.current_stream(index)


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
            index = device.index
            handle = torch._C._cuda_getCurrentRawStream(index)
            self._stream, self.stream = _stream_at(index, handle), (GPU_BACKEND, index, handle)

    def keep(self, tensor: Tensor) -> Tensor:
        """If it is freed, PyTorch will not reuse its memory until the stream has run the call, or copied it."""
        if self._stream is not None and type(tensor) in _PLAIN and tensor.is_cuda:
            tensor.record_stream(self._stream)
        return tensor

    def lend(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Capsule:
        return to_dlpack(_dense(self.keep(tensor), dtype))

    def lend_any(self, tensor: Tensor | None, dtype: torch.dtype | None = None) -> Capsule | None:
        return None if tensor is None else self.lend(tensor, dtype)

    def lend_all(self, tensors: Sequence[Tensor]) -> list[Capsule]:
        """A large group's time is the host's, so this takes the usual case all at once."""
        if not _are_dense(tensors) or (self._stream is not None and min(map(Tensor.get_device, tensors), default=0) < 0):
            return [*map(self.lend, tensors)]
        if self._stream is not None:
            deque(map(Tensor.record_stream, tensors, repeat(self._stream)), 0)
        return [*map(to_dlpack, tensors)]

    def results(self, shapes: Sequence[Sequence[int]], dtype: torch.dtype, may_share: bool) -> list[Tensor]:
        """Room for several, each with a dimension. If they `may_share` storage, those with alike rows do."""
        if math.gcd(*map(math.prod, shapes)) * dtype.itemsize % ALIGNMENT:
            return [self._room(shape, dtype) for shape in shapes]
        allocate = torch.empty(0, dtype=dtype, device=self._device).new_empty
        if not may_share:
            return [*starmap(allocate, shapes)]
        blocks, order = _blocks_for(tuple(shapes))
        # The pieces do not overlap, so each may count its own changes.
        pieces = [piece for shape, rows in blocks for piece in allocate(*shape).unsafe_split_with_sizes(rows)]
        return [*map(pieces.__getitem__, order)]

    def result(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Capsule]:
        """Room for a result. It belongs to the current stream, as that of any operator does."""
        tensor = self._room(shape, dtype)
        return tensor, to_dlpack(tensor)

    def _room(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        spare = -count % (ALIGNMENT // dtype.itemsize)
        if spare:
            return torch.empty(count + spare, dtype=dtype, device=self._device).resize_(shape)
        # Parsing a list of lengths would take as long as the allocation.
        return torch.empty(*shape, dtype=dtype, device=self._device)
