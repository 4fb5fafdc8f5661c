"""The installed package, and how it shares a process."""

import importlib.metadata
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import hotrow
import torch
from hotrow.torch._devices import open_device
from support import Location, bags, batch_of, pattern, patterned, same

CPU = torch.device("cpu")


def output_of(script):
    outcome = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=300, check=False
    )
    assert outcome.returncode == 0, outcome.stderr
    return outcome.stdout + outcome.stderr


def test_importing_prints_nothing_and_the_native_module_needs_no_torch():
    script = """
        import sys, hotrow
        assert "torch" not in sys.modules
        if sys.platform == "linux":
            maps = open("/proc/self/maps").read()
            assert "_native.abi3" in maps and not any(name in maps for name in ("libtorch", "libc10", "libcuda"))
        import hotrow.torch
    """
    assert output_of(script) == ""


def test_the_wheel_is_abi3_and_typed():
    installed = importlib.metadata.distribution("hotrow")
    assert "-abi3-" in installed.read_text("WHEEL")
    assert {"py.typed", "_native.pyi"} <= {file.name for file in installed.files}
    assert installed.version == hotrow.__version__


def test_the_stubs_are_those_of_the_native_module(tmp_path):
    outcome = subprocess.run(
        [sys.executable, "-m", "mypy.stubtest", "hotrow._native"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


def test_other_threads_run_during_work():
    module, ticks, done = bags(CPU, [(1000, 512)], Location.DEVICE), [0], threading.Event()
    batch = torch.randint(0, 1000, (1 << 18,)), torch.arange(0, (1 << 18) + 1, 64)

    def tick():
        while not done.wait(0.0001):
            ticks[0] += 1

    # With so long a switch interval, only a call that releases the GIL lets the other thread run.
    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(1000)
    try:
        thread.start()
        before = ticks[0]
        module._core.steps.lookup((4096, *batch, None), False, False, (4096, 512), torch.float32)
        after = ticks[0]
    finally:
        sys.setswitchinterval(interval)
        done.set()
        thread.join()
    assert after > before


def test_threads_share_a_module(device):
    module = patterned(device)

    def train(row):
        for _ in range(10):
            module(*batch_of(device, [row, row + 4])).sum().backward()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, range(4)))
    same(module.get_weights(0), pattern(0, 8) - 10)


def test_the_cpu_works_in_place():
    module, batch = patterned(CPU), batch_of(CPU, [1, 2] * 5000, *[[3]] * 5000)
    for _ in range(4):
        before = open_device(CPU).counters()
        module(*batch).sum().backward()
    _, allocations, uploaded, downloaded = (now - then for now, then in zip(open_device(CPU).counters(), before))
    # The few bytes downloaded are the fault record, which each wait reads.
    assert (allocations, uploaded, downloaded < 200) == (0, 0, True)


if hasattr(os, "fork"):

    def test_a_forked_process_gets_an_error_and_does_not_hang(tmp_path):
        script = f"""
            import os, warnings, torch, hotrow.torch as ht
            spec = 8, 4, ht.EmbeddingLocation.MANAGED_CACHING, ht.ComputeDevice.CPU
            module = ht.EmbeddingBags([spec], storage_dir={str(tmp_path)!r})
            warnings.simplefilter("ignore")
            if os.fork() == 0:
                try:
                    module.flush()
                except RuntimeError as error:
                    print("spawn" in str(error), flush=True)
                del module
                os._exit(0)
            os.wait()
            module.flush()
        """
        assert output_of(script) == "True\n"
