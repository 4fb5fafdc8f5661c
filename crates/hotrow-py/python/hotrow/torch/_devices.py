"""Choosing a backend. A process opens each device once."""

import os
import threading

import torch

from hotrow import _native

# ROCm's tensors are also called CUDA tensors.
GPU_BACKEND = "hip" if torch.version.hip else "cuda"

_opened: dict[tuple[str, int], _native.Device] = {}
_opening = threading.Lock()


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


def open_device(device: torch.device, backend: str | None = None) -> _native.Device:
    """Where work on the tensors of `device` runs."""
    backend = backend_for(device, backend)
    key = backend, _ordinal(device) if backend in ("cuda", "hip") else 0
    if key not in _opened:
        with _opening:
            if key not in _opened:
                _opened[key] = _native.Device(*key)
    return _opened[key]


def synchronize() -> None:
    """Waits for all of hotrow's work, and raises the first bad input that a GPU has found since the last wait."""
    for device in list(_opened.values()):
        device.wait()
