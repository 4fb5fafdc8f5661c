"""Choosing a backend. A process opens each device once, and again if it has failed."""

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


# They raise bad input that PyTorch's own kernels have found.
checks_after_waits: weakref.WeakSet[Check] = weakref.WeakSet()


def backend_for(device: torch.device, backend: str | None = None) -> str:
    """The one that is asked for, or else `HOTROW_BACKEND`, or else that of tensors on `device`."""
    if device.type not in ("cpu", "cuda"):
        raise NotImplementedError(f"hotrow takes CPU and CUDA tensors, and none on {device.type}")
    chosen = (os.environ.get("HOTROW_BACKEND") or None) if backend is None else backend
    if chosen is not None:
        return chosen.strip().lower()
    return "cpu" if device.type == "cpu" else GPU_BACKEND


def _ordinal(device: torch.device) -> int:
    if device.type == "cuda" and device.index is not None:
        return device.index
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def open_device(device: torch.device, backend: str | None = None, must_work: bool = False) -> _native.Device:
    """Where work on the tensors of `device` runs. If it `must_work`, one that has failed is opened afresh."""
    backend = backend_for(device, backend)
    key = backend, _ordinal(device) if backend in ("cuda", "hip") else 0
    found = _opened.get(key)
    if found is None or (must_work and found.has_failed()):
        with _opening:
            if _opened.get(key) is found:
                _opened[key] = _native.Device(*key)
    return _opened[key]


def synchronize() -> None:
    """Waits for all of hotrow's work, and raises the first bad input that has not been raised yet."""
    try:
        for device in list(_opened.values()):
            device.wait()
    finally:
        for each in list(checks_after_waits):
            each.check()
