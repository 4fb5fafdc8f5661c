"""At an address-space limit a call raises MemoryError, and works once there is room."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import resource, sys, torch
import hotrow.torch as ht

def at_a_rising_limit(call):
    usual, room = resource.getrlimit(resource.RLIMIT_AS), 1 << 20
    while True:
        with open("/proc/self/statm") as sizes:
            in_use = int(sizes.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + room, usual[1]))
        try:
            call()
            break
        except MemoryError:
            room += max(1 << 20, room // 4)
            assert room < 1 << 30
        finally:
            resource.setrlimit(resource.RLIMIT_AS, usual)
    assert room > 1 << 20, "it never met the limit"

rows, location = 500_000, ht.EmbeddingLocation.MANAGED_CACHING
module = ht.EmbeddingBags([(rows, 8, location, ht.ComputeDevice.CPU)], cache_bytes=1 << 20)
weights, ids, path = torch.rand(rows, 8), torch.arange(rows).flip(0), sys.argv[1]
at_a_rising_limit(lambda: module.set_weights(0, weights))
at_a_rising_limit(lambda: module.save_checkpoint(path))
at_a_rising_limit(lambda: module.set_weights(0, weights, ids))
assert torch.equal(module.get_weights(0), weights.flip(0))
at_a_rising_limit(lambda: module.load_checkpoint(path))
assert torch.equal(module.get_weights(0), weights)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_calls_raise_memory_error_and_work_once_there_is_room(tmp_path):
    # glibc would otherwise serve large blocks from address space that it has set aside, and hide them from the limit.
    settings = {"HOTROW_BACKEND": "cpu", "MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}
    command = [sys.executable, "-c", SCRIPT, tmp_path / "checkpoint"]
    outcome = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=300, check=False)
    assert outcome.returncode == 0, outcome.stderr
