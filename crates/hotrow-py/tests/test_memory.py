"""What a module says of its memory, before it is built and as it runs."""

import hotrow.torch as ht
import pytest
import torch
from support import CACHED, Location, bags, batch_of, close, pattern, patterned, same

MIB = 1 << 20


def one_id_bags(device, ids):
    return ids.to(device), torch.arange(len(ids) + 1, device=device)


def total(use):
    return use.device_bytes + use.host_bytes


def test_a_module_takes_about_what_it_said(device):
    compute = ht.ComputeDevice[device.type.upper()]
    specs = [(200_000, 64, CACHED, compute), (50_000, 8, Location.MANAGED, compute)]
    options = {"optimizer": ht.OptimType.EXACT_ROWWISE_ADAGRAD, "cache_load_factor": 0.1, "initial_bound": 0.1}
    generator = torch.get_rng_state()
    needed = ht.EmbeddingBags.memory_needed(specs, ids_per_batch=20_000, **options)
    same(torch.get_rng_state(), generator)
    module = ht.EmbeddingBags(specs, **options)
    for _ in range(3):
        module(*one_id_bags(device, torch.randint(50_000, (20_000,)))).sum().backward()
    used = module.memory_use()
    assert used.host_bytes >= 200_000 * 65 * 4 and used.device_bytes >= 20_000 * 65 * 4
    assert total(used) == pytest.approx(total(needed), rel=0.15)


@pytest.mark.parametrize("size", [{"cache_load_factor": 0.25}, {"cache_sets": 1 << 13}])
@pytest.mark.parametrize("optimizer", [ht.OptimType.EXACT_ADAGRAD, ht.OptimType.ADAM])
def test_optimizer_state_does_not_enlarge_the_cache(optimizer, size):
    specs = [(1 << 20, 128, CACHED, ht.ComputeDevice.CPU)]
    needed = ht.EmbeddingBags.memory_needed(specs, ids_per_batch=100, optimizer=optimizer, backend="cpu", **size)
    assert 128 * MIB < needed.device_bytes < 140 * MIB


def test_tables_that_would_not_fit_have_an_answer_and_no_store_is_made(tmp_path):
    specs = [(1 << 34, 128, CACHED, ht.ComputeDevice.CPU)]
    in_memory = ht.EmbeddingBags.memory_needed(specs, ids_per_batch=1000, cache_bytes=MIB, backend="cpu")
    on_disk = ht.EmbeddingBags.memory_needed(
        specs, ids_per_batch=1000, cache_bytes=MIB, backend="cpu", storage_dir=tmp_path / "store"
    )
    assert in_memory.host_bytes >= 1 << 43 and 1 << 30 <= on_disk.host_bytes < 2 << 30
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="ids_per_batch"):
        ht.EmbeddingBags.memory_needed(specs, ids_per_batch=-1, backend="cpu")


def test_a_large_batch_s_memory_is_given_back(device):
    module = bags(device, [(100_000, 16)], cache_load_factor=0.01)
    module(*batch_of(device, [1])).sum().backward()
    before = total(module.memory_use())
    module(*one_id_bags(device, torch.arange(100_000))).sum().backward()
    assert total(module.memory_use()) > before + 10 * MIB
    for _ in range(80):
        module(*batch_of(device, [1])).sum().backward()
    assert total(module.memory_use()) < before + MIB


def test_outputs_that_are_kept_can_still_be_trained(device):
    module = patterned(device)
    outputs = [module(*batch_of(device, [step % 8])) for step in range(200)]
    for output in outputs:
        output.sum().backward()
    close(module.get_weights(0), pattern(0, 8) - 25)
