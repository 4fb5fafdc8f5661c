"""Saving and loading a module: `state_dict`, pickles and checkpoint files."""

import copy
import io
import pickle
from pathlib import Path

import hotrow.torch as ht
import pytest
import torch
from hotrow import _native
from support import CACHED, Location, bags, batch_of, moved, pattern, patterned, random_batch, row_7, same, step

CPU = torch.device("cpu")
SHAPES = [(60, 8), (9, 3)]
FILES = Path(__file__).with_name("files")


def adam(device, location=CACHED, **options):
    """A module under Adam, whose steps depend on all of its state: moments, step count, seed and learning rate."""
    options = {"weights_precision": ht.SparseType.FP16, "initial_bound": 0.5, "cache_bytes": 400, **options}
    return bags(device, SHAPES, location, optimizer=ht.EmbOptimType.ADAM, **options)


def train(module, device, seed):
    torch.manual_seed(seed)
    for _ in range(3):
        output = module(*moved(device, *random_batch([60, 9], 4)))
        output.backward(torch.randn(output.shape).to(device))
    return [module.get_weights(table) for table in range(2)]


@pytest.mark.parametrize("first", ["memory", "disk"])
@pytest.mark.parametrize("second", ["device", "memory", "disk"])
def test_training_resumes_with_the_same_bits(device, tmp_path, first, second):
    def build(where, folder, **options):
        options |= {"storage_dir": tmp_path / folder} if where == "disk" else {}
        return torch.nn.Sequential(adam(device, Location.DEVICE if where == "device" else CACHED, **options))

    source, resumed, file = build(first, "a", seed=2**64 - 3), build(second, "b"), io.BytesIO()
    source[0].set_learning_rate(0.03)
    train(source[0], device, 1)
    train(resumed[0], device, 2)
    torch.save(source.state_dict(), file)
    file.seek(0)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    same(train(resumed[0], device, 3), train(source[0], device, 3))


@pytest.mark.parametrize(
    "optimizer", ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD", "ADAM", "PARTIAL_ROWWISE_ADAM"]
)
@pytest.mark.parametrize("is_on_disk", [False, True])
def test_every_optimizers_state_loads_in_every_way(tmp_path, optimizer, is_on_disk):
    def trained(folder, seed):
        module = bags(
            CPU, SHAPES, optimizer=ht.EmbOptimType[optimizer], storage_dir=tmp_path / folder if is_on_disk else None
        )
        train(module, CPU, 1)
        module.set_weights(1, torch.full((9, 3), seed))
        return module

    source, loaded, copied = trained("source", 1), trained("loaded", 2), trained("copied", 3)
    source(*batch_of(CPU, [], [4])).sum().backward()
    state = source.state_dict()
    loaded.load_state_dict(state)
    for key, value in copied.state_dict().items():
        value.copy_(state[key])
    same(loaded.state_dict(), state)
    same(copied.state_dict(), state)
    if not is_on_disk:
        same(copy.deepcopy(source).state_dict(), state)
        loaded.load_state_dict({"table1.weight": torch.ones(9, 3)}, strict=False)
        same(loaded.state_dict(), state | {"table1.weight": torch.ones(9, 3)})


def test_a_file_with_another_ranks_scalars_is_refused(tmp_path):
    from safetensors.torch import save_file

    module = adam(CPU, seed=1)
    state = copy.deepcopy(module.state_dict())
    state["table0.scalars"][-1] = 2
    save_file(state, tmp_path / "ours")
    module.load_checkpoint(tmp_path / "ours")
    save_file(state | {"seed": torch.tensor(2)}, tmp_path / "theirs")
    with pytest.raises(ValueError, match="another rank than table .table0.*load_state_dict"):
        module.load_checkpoint(tmp_path / "theirs")


def test_a_state_is_a_copy_that_has_the_cached_rows_and_flushes(device, tmp_path):
    def reopened():
        return bags(device, [(2**40, 4)], storage_dir=tmp_path, cache_bytes=1024, learning_rate=1)

    module = reopened()
    module(*batch_of(device, [3, 3, 2**39])).sum().backward()
    state = module.state_dict()
    module(*batch_of(device, [3, 4])).sum().backward()
    assert (state["table0.ids"].tolist(), state["table0.weight"][:, 0].tolist()) == ([3, 2**39], [-2, -1])
    with pytest.raises((OSError, ValueError), match="in use"):
        reopened()
    module.revert()
    same(module.state_dict(), state)


def test_an_untouched_disk_table_has_a_state(tmp_path):
    module = bags(CPU, [(2**40, 4)], storage_dir=tmp_path, cache_bytes=0)
    state = module.state_dict()
    module.set_weights(0, torch.ones(1, 4), torch.tensor([5]))
    module.load_state_dict(state)
    assert module.get_weights(0, torch.tensor([5])).tolist() == [[0] * 4]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("is_pickle", [False, True])
def test_a_stored_state_or_module_loads_whole(version, is_pickle):
    saved = torch.load(FILES / f"state-{version}.pt", weights_only=True)
    if is_pickle:
        module = pickle.loads((FILES / f"module-{version}.pickle").read_bytes())
    else:
        (module := adam(CPU)).load_state_dict(saved)
    state = module.state_dict()
    assert (saved.pop("version"), state["steps"], module.get_learning_rate()) == (version, 3, pytest.approx(0.03))
    same({key: state[key] for key in saved}, saved)
    train(module, CPU, 1)


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_a_safetensors_file_of_a_state_has_its_moments_and_steps(device, tmp_path, is_on_disk):
    from safetensors.torch import save_file

    source, module = adam(device, storage_dir=tmp_path / "store" if is_on_disk else None), adam(device)
    source.set_learning_rate(0.03)
    train(source, device, 1)
    save_file(torch.nn.Sequential(source, torch.nn.Linear(1, 1)).state_dict(), tmp_path / "state")
    module.load_checkpoint(tmp_path / "state")
    same(train(module, device, 2), train(source, device, 2))


@pytest.mark.parametrize(("built", "resumed"), [(1, 0.5), (0.125, 0.125), (0, 0)])
def test_a_rate_that_was_changed_at_building_wins_over_the_saved_one(device, built, resumed):
    source, module = bags(device, [(8, 4)], learning_rate=1), bags(device, [(8, 4)], learning_rate=built)
    source.set_learning_rate(0.5)
    module.load_state_dict(source.state_dict())
    step(module, device)
    assert row_7(module) == [-resumed]


def test_loading_one_table_reads_no_other(tmp_path, monkeypatch):
    module = bags(CPU, [(2**40, 4), (10, 4)], optimizer=ht.EmbOptimType.ADAM, storage_dir=tmp_path, cache_bytes=1024)
    step(module, CPU)
    moments, trained = copy.deepcopy(module.split_optimizer_states()[1]), row_7(module)[0]
    monkeypatch.delattr(_native, "state")
    module.load_state_dict({"table1.weight": pattern(0, 10)}, strict=False)
    assert row_7(module) == [trained, 70]
    same([moment.clone() for moment in module.split_optimizer_states()[1]], moments)


def test_weights_alone_load_when_not_strict():
    module = adam(CPU)
    train(module, CPU, 1)
    before, weights = module.state_dict(), {"table1.weight": torch.ones(9, 3).half()}
    outcome = module.load_state_dict(weights | {"other": torch.ones(1)}, strict=False)
    assert ("table1.first_moment" in outcome.missing_keys, outcome.unexpected_keys) == (True, ["other"])
    same(module.state_dict(), before | weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": torch.tensor(4)}, "version 4"),
        ({"table1.second_moment": torch.zeros(9, 1)}, r"table1.second_moment.*\[9, 1\].*\[9, 3\]"),
        ({"table1.scalars": torch.zeros(6)}, "table1.scalars"),
        ({"table1.weight": torch.zeros(9, 3)}, "table1.weight"),
        ({"table1.weight": torch.zeros(9, 3).double()}, "table1.weight"),
        ({"table1.ids": torch.arange(9).flip(0)}, "out of order"),
        ({"table1.ids": torch.arange(9), "initial_bound": torch.tensor(0.25)}, "initial bound"),
        ({"steps": torch.tensor(-1)}, "`steps` is -1"),
        ({"steps": 3}, "must be a tensor"),
        ({"learning_rate": torch.tensor(torch.nan)}, "learning rate is NaN"),
    ],
)
def test_a_bad_state_changes_nothing(change, message):
    module, other = adam(CPU), adam(CPU)
    train(other, CPU, 1)
    before = module.state_dict()
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(other.state_dict() | change)
    same(module.state_dict(), before)


def test_a_copy_trains_apart_and_alike(device):
    module = adam(device)
    train(module, device, 1)
    copied = copy.deepcopy(module)
    same(train(copied, device, 2), train(module, device, 2))


def test_disk_tables_refuse_to_be_copied(tmp_path):
    with pytest.raises(TypeError, match="storage_dir"):
        copy.deepcopy(adam(CPU, storage_dir=tmp_path))


def test_checkpoint_files(device, tmp_path):
    module, other = patterned(device), bags(device, [(8, 4)])
    module(*batch_of(device, [3, 3])).sum().backward()
    module.save_checkpoint(tmp_path / "tables.safetensors")
    other.load_checkpoint(str(tmp_path / "tables.safetensors"))
    assert other.get_weights(0)[3].tolist() == [28, 29, 30, 31]
    with pytest.raises(OSError, match="missing"):
        other.load_checkpoint(tmp_path / "missing")
    same(other.get_weights(0)[:3], pattern(0, 3))
