"""Choosing a backend and opening its device. A process opens each device once, and again only if it has failed."""

import functools
import os
import threading
import weakref
from typing import Protocol

import torch

from hotrow import _native

# ROCm's tensors are also called CUDA tensors.
GPU_BACKEND = "hip" if torch.version.hip else "cuda"

_opened: dict[tuple[str, int], _native.Device] = {}
_opening = threading.RLock()


class Check(Protocol):
    def check(self) -> None: ...


# `synchronize` runs these after its wait. They raise the bad input that was found by PyTorch's kernels, not by hotrow's.
checks_after_waits: weakref.WeakSet[Check] = weakref.WeakSet()


def check_is_supported(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise NotImplementedError(f"hotrow takes CPU and CUDA tensors, and none on {device.type}")


def backend_for(device: torch.device, backend: str | None = None) -> str:
    """Returns `backend` if it is given, or else `HOTROW_BACKEND`, or else the backend for tensors on `device`."""
    check_is_supported(device)
    chosen = (os.environ.get("HOTROW_BACKEND") or None) if backend is None else backend
    if chosen is not None:
        return chosen.strip().lower()
    return "cpu" if device.type == "cpu" else GPU_BACKEND


def device_and_backend(device: torch.device | str | int, backend: str | None) -> tuple[torch.device, str]:
    """Chooses the device of a module's tensors, and the backend that runs its tables."""
    device = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    backend = backend_for(device, backend)
    if device.type == "cpu" or backend not in ("cuda", "hip"):
        return torch.device("cpu"), backend
    if not torch.cuda.is_available():
        raise RuntimeError('PyTorch finds no CUDA device; use ComputeDevice.CPU, with backend="wgpu" for any other GPU')
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index), backend


def ordinal_of(device: torch.device, backend: str) -> int:
    """The backend's number for the GPU that serves tensors on `device`."""
    if backend not in ("cuda", "hip"):
        return 0
    if device.type == "cuda" and device.index is not None:
        return device.index
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def open_device(device: torch.device, backend: str | None = None, must_work: bool = False) -> _native.Device:
    """Returns the native device for tensors on `device`. With `must_work`, one that has failed is opened afresh."""
    backend = backend_for(device, backend)
    key = backend, ordinal_of(device, backend)
    found = _opened.get(key)
    if found is None or (must_work and found.has_failed()):
        with _opening:
            if _opened.get(key) is found:
                _opened[key] = _native.Device(*key)
                _device_of_gpu.cache_clear()
    return _opened[key]


def operator_device(gpu: int | None, backend_variable: str | None) -> _native.Device:
    """The native device for an operator on a GPU's tensors or the CPU's. `backend_variable` is `HOTROW_BACKEND`."""
    return open_device(torch.device("cpu")) if gpu is None else _device_of_gpu(gpu, backend_variable)


@functools.cache
def _device_of_gpu(index: int, backend_variable: str | None) -> _native.Device:
    return open_device(torch.device("cuda", index))


def synchronize() -> None:
    """Waits for hotrow's work on every device, and raises `ValueError` for the first bad input not yet reported."""
    try:
        for device in list(_opened.values()):
            device.wait()
    finally:
        for each in list(checks_after_waits):
            each.check()
