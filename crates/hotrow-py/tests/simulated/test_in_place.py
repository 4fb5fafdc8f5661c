"""The native module on GPU memory and streams, which PyTorch cannot get from the simulator.

The simulator runs work only when the host waits, takes streams in a seeded order, and ends each allocation at a guard.
"""

import contextlib
import ctypes
import math
import os

import pytest
import torch
from hotrow import _native
from hotrow.torch import _binning, _lending
from hotrow.torch._devices import open_device
from hotrow.torch._settings import OptimizerSettings
from support import close, pattern, patterned, same
from test_binning import GENERIC, NAMES, SEGMENTS, arguments, assert_as_fbgemm
from torch.utils.dlpack import to_dlpack

CPU = torch.device("cpu")
DEVICE = open_device(CPU, "hip")
HIP = ctypes.CDLL(os.path.join(os.environ["ROCM_PATH"], "lib/libamdhip64.so"))
DEFAULT_STREAM = 0
# So many logits make the device turn boundaries into edges first.
MANY_LOGITS = 33_000
SGD_AT_1 = OptimizerSettings("exact_sgd", 1, 1e-8, (0.9, 0.999), 0, 0, 0)
DLPACK_ROCM, NON_BLOCKING, ANY_DIRECTION = 10, 1, 4
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensorStart(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


def hip(name, *given):
    assert getattr(HIP, name)(*(ctypes.c_size_t(each) if isinstance(each, int) else each for each in given)) == 0


def new_stream():
    stream = ctypes.c_size_t()
    hip("hipStreamCreateWithPriority", ctypes.byref(stream), NON_BLOCKING, 0)
    return stream.value


class OnGpu:
    """Stands for a tensor on the GPU."""

    def __init__(self, shape, dtype=torch.float32, index=0):
        self.index, self.host, address = index, torch.empty(shape, dtype=dtype), ctypes.c_size_t()
        hip("hipMalloc", ctypes.byref(address), max(self.host.nbytes, 1))
        self.address = address.value

    @classmethod
    def of(cls, tensor):
        if not torch.is_tensor(tensor):
            return tensor
        copy, tensor = cls(tensor.shape, tensor.dtype), tensor.contiguous()
        if tensor.numel():
            hip("hipMemcpyAsync", copy.address, tensor.data_ptr(), tensor.nbytes, ANY_DIRECTION, 0)
        return copy

    def queue_copy(self, source, stream):
        hip("hipMemcpyAsync", self.address, source.address, self.host.nbytes, ANY_DIRECTION, stream)

    def read(self, stream):
        """Copies the values to the host, waiting for `stream` alone."""
        hip("hipMemcpyAsync", self.host.data_ptr(), self.address, self.host.nbytes, ANY_DIRECTION, stream)
        return self.host.clone()

    def lend(self):
        capsule = to_dlpack(self.host)
        tensor = DLTensorStart.from_address(capsule_pointer(capsule, b"dltensor"))
        tensor.data, tensor.device_type, tensor.device_id = self.address, DLPACK_ROCM, self.index
        return capsule


class Hooks(_lending.Hooks):
    """PyTorch's part of a call, for `OnGpu`."""

    gpu_backend, current_stream, device = "hip", DEFAULT_STREAM, DEVICE
    is_capturing = staticmethod(lambda: False)
    raw_stream = staticmethod(lambda index: Hooks.current_stream)
    stream_at = staticmethod(lambda index, handle: None)
    operator_device = staticmethod(lambda index, backend: Hooks.device)
    padded_result = staticmethod(lambda like, shape, dtype: OnGpu(shape, dtype or like.host.dtype))

    @staticmethod
    def dense_capsule(tensor, *options):
        return tensor.lend() if type(tensor) is OnGpu else _lending.dense_capsule(tensor, *options)


@contextlib.contextmanager
def on(stream):
    Hooks.current_stream = stream
    _native.set_hooks(Hooks)
    try:
        yield
    finally:
        _native.set_hooks(_lending.Hooks)


def calibrate(given, stream):
    kernel = (
        _binning._generic if "bin_boundaries" in given else _binning._by_feature if "num_bins" in given else _binning._plain
    )
    with on(stream):
        return [result.read(stream) for result in kernel(*map(OnGpu.of, given.values()))]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_arrays_on_the_device_give_fbgemms_results_with_no_wait(name, dtype):
    for _ in range(2):
        given, before = arguments(name, dtype=dtype), DEVICE.counters()
        assert_as_fbgemm(name, given, calibrate(given, new_stream()))
    assert DEVICE.counters() == before


@pytest.mark.parametrize(
    "boundaries",
    [
        torch.linspace(0, 1, 700, dtype=torch.float64),
        torch.linspace(0.5, 0.500001, 700, dtype=torch.float64),
        torch.logspace(-45, 0, 700, dtype=torch.float64),
        torch.tensor([0, 0, 0.5, 0.5, 1, 1], dtype=torch.float64),
        torch.zeros(0, dtype=torch.float64),
    ],
)
@pytest.mark.parametrize("padding", [0, MANY_LOGITS])
def test_the_device_finds_the_edges_that_the_host_does(boundaries, padding):
    near = boundaries.logit().float()
    beside = [near.nextafter(torch.tensor(side)) for side in (-math.inf, math.inf)]
    logit = torch.cat([near, *beside, torch.tensor([math.nan, -math.inf, math.inf, 0]), torch.randn(padding)])
    counts = torch.full(((len(boundaries) + 1) * (SEGMENTS + 1),), 20.0, dtype=torch.float64)
    given = arguments(GENERIC, logit.shape) | {"logit": logit, "bin_boundaries": boundaries, "positive_weight": 1.0}
    given |= {"bin_num_examples": counts, "bin_num_positives": 20 * torch.rand_like(counts)}
    close(calibrate(given, DEFAULT_STREAM), getattr(torch.ops.hotrow, GENERIC)(**given), equal_nan=True)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("bin_boundaries", 0.0, "has 0 at position 198"),
        ("bin_boundaries", 1.5, "has 1.5 at position 198"),
        ("bin_boundaries", math.nan, "has NaN at position 198"),
        ("bin_num_examples", math.inf, "bin 198 has a count of inf"),
        ("bin_num_positives", -1.0, "bin 198 has a count of -1"),
    ],
)
@pytest.mark.parametrize("logits", [21, MANY_LOGITS])
def test_a_bad_array_is_raised_once_by_the_next_wait(name, value, message, logits):
    given = arguments(GENERIC, (logits,))
    given[name][198] = value
    calibrate(given, DEFAULT_STREAM)
    with pytest.raises(ValueError, match=message):
        DEVICE.wait()
    DEVICE.wait()


def test_a_step_keeps_its_order_across_streams_with_no_wait_or_copy():
    steps, streams = patterned(CPU, [(8, 3)], backend="hip")._core.steps, [new_stream() for _ in range(3)]
    offsets, ones = OnGpu.of(torch.tensor([0, 1])), OnGpu.of(torch.ones(1, 3))
    sources, outputs = [OnGpu.of(torch.tensor([row])) for row in range(2)], []
    for step in range(12):
        if step == 6:
            before = DEVICE.counters()
        # Nothing but hotrow orders these streams, and the prefetch must see the ids that are copied here.
        first, second, third = streams[step % 3 :] + streams[: step % 3]
        ids = OnGpu(1, torch.int64)
        ids.queue_copy(sources[step % 2], first)
        with on(first):
            batch = steps.prefetch((1, ids, offsets, None), True)
        with on(second):
            outputs.append(steps.forward(batch, ids, (1, 3), torch.float32))
        with on(third):
            steps.backward(batch, ones, step % 4 < 2, False)
        if step % 4 >= 2:
            with on(first):
                steps.update(ids, SGD_AT_1, False)
    assert DEVICE.counters() == before
    for step, output in reversed(list(enumerate(outputs))):
        same(output.read(streams[(step + 1) % 3]), pattern(0, 2, 3)[[step % 2]] - step // 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_select_writes_the_callers_memory(dtype):
    rows, ids, stream = pattern(0, 5, 3).to(dtype), torch.tensor([4, 0, 4], dtype=torch.int32), new_stream()
    with on(stream):
        [picked] = _native.select([OnGpu.of(rows)], [OnGpu.of(ids)], None)
        [summed] = _native.select([picked], [OnGpu.of(ids)], [5])
    same([picked.read(stream), summed.read(stream)], [rows[ids], rows * torch.tensor([1, 0, 0, 0, 2])[:, None]])


def test_tensors_that_are_elsewhere_are_refused_and_harm_nothing(monkeypatch):
    rows, ids, unknown_stream = OnGpu((1, 4)), OnGpu.of(torch.tensor([0])), 12345
    for device, backend, stream, group, message in [
        (DEVICE, "hip", unknown_stream, (OnGpu((1, 4), index=1), ids), "on hip:1, and the work is on hip:0"),
        (DEVICE, "cuda", unknown_stream, (rows, ids), "on cuda:0, and the work is on hip:0"),
        (DEVICE, "hip", DEFAULT_STREAM, (rows, OnGpu(1, torch.int64, index=1)), "not on the same device"),
        (DEVICE, "hip", DEFAULT_STREAM, (rows, torch.tensor([0])), "not on the same device"),
        (DEVICE, "hip", DEFAULT_STREAM, (torch.zeros(1, 4), ids), "not on the same device"),
        (open_device(CPU, "cpu"), "hip", DEFAULT_STREAM, (rows, ids), "the cpu backend cannot use"),
    ]:
        monkeypatch.setattr(Hooks, "device", device)
        monkeypatch.setattr(Hooks, "gpu_backend", backend)
        with on(stream), pytest.raises(ValueError, match=message):
            _native.select([group[0]], [group[1]], None)
        device.wait()
