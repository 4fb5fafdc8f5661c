"""Changing the tables through their state, by hand and with `torch.distributed.checkpoint`."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import Location, bags, pattern, patterned, row_7, same, step
from test_state import FILES, adam, train
from test_weights import REFUSED, WRITES
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict

CPU = torch.device("cpu")
W = pattern(0, 8)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("name", [*sorted(WRITES.keys() - REFUSED - {"parameter", "shallow copy"}), "bits", "unsafe chunk"])
@pytest.mark.parametrize("is_inference", [False, True])
def test_a_write_to_a_new_state_changes_the_table(name, is_inference):
    module, expected = patterned(CPU), W.clone()
    with torch.inference_mode(is_inference):
        for target in module.state_dict()["table0.weight"], expected:
            torch.manual_seed(3)
            WRITES[name](target)
    same(module.get_weights(0), expected)


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_copying_each_tensor_is_a_load(device, tmp_path, is_on_disk):
    source = adam(device, seed=1, storage_dir=tmp_path / "a" if is_on_disk else None)
    module = adam(device, seed=2, storage_dir=tmp_path / "b" if is_on_disk else None)
    source.set_learning_rate(0.03)
    train(source, device, 1)
    train(module, device, 1)
    saved = source.state_dict()
    for key, value in module.state_dict().items():
        value.copy_(saved[key])
    same(train(module, device, 2), train(source, device, 2))


def test_copying_one_listed_row_into_none_is_refused(tmp_path):
    source, module = (bags(CPU, [(8, 4)], storage_dir=tmp_path / name) for name in "ab")
    step(source, CPU)
    with pytest.raises(ValueError, match="`table0.weight` lists no rows"):
        module.state_dict()["table0.weight"].copy_(source.state_dict()["table0.weight"])


def test_a_state_that_was_put_aside_and_the_tables_leave_each_other_alone(device):
    module = bags(device, [(8, 4)], learning_rate=1)
    step(module, device)
    average = module.state_dict()["table0.weight"]
    step(module, device, 2)
    assert average[7, 0] == -1
    average += module.state_dict()["table0.weight"]
    average.copy_(average / 2)
    assert (average[7, 0], row_7(module)) == (-2, [-3])
    for change in lambda: module.set_weights(0, W), lambda: module.load_state_dict({"table0.weight": W}, strict=False):
        earlier = module.state_dict()["table0.weight"]
        change()
        earlier.zero_()
        same(module.get_weights(0), W)


def test_a_states_tensor_that_becomes_a_parameter_leaves_the_table_alone():
    module = patterned(CPU)
    other = torch.nn.Embedding.from_pretrained(module.state_dict()["table0.weight"], freeze=False)
    other(torch.tensor([7])).sum().backward()
    torch.optim.SGD(other.parameters(), lr=1).step()
    other.weight.data.add_(5)
    assert (other.weight[7, 0], row_7(module)) == (74, [70])


def test_a_write_that_the_table_would_miss_or_cannot_hold_raises():
    module = patterned(CPU)
    with pytest.raises(ValueError, match="read-only"):
        module.state_dict()["table0.weight"].numpy().fill(0)
    with pytest.raises(ValueError, match="not finite"):
        module.state_dict()["table0.weight"].div_(0)
    same(module.get_weights(0), W)


def test_copies_of_a_state_are_plain():
    module, file = patterned(CPU), io.BytesIO()
    state = module.state_dict()
    torch.save(state, file)
    file.seek(0)
    cloned = {key: value.clone() for key, value in state.items()}
    for copied in torch.load(file, weights_only=True), copy.deepcopy(state), pickle.loads(pickle.dumps(state)), cloned:
        assert {type(value) for value in copied.values()} == {torch.Tensor}
        same(copied, state)
        copied["table0.weight"].zero_()
    same(module.get_weights(0), W)
    assert f"{state['learning_rate']:.1f} {state['steps']!r}" == "1.0 tensor(0)"


@pytest.mark.parametrize(("first", "second"), [("memory", "memory"), ("disk", "disk"), ("memory", "disk")])
@pytest.mark.parametrize("is_loaded_again", [False, True])
def test_a_distributed_checkpoint_loads_in_place(device, tmp_path, first, second, is_loaded_again):
    source = adam(device, seed=2**64 - 3, storage_dir=tmp_path / "a" if first == "disk" else None)
    module = adam(device, storage_dir=tmp_path / "b" if second == "disk" else None)
    source.set_learning_rate(0.03)
    train(source, device, 1)
    dcp.save({"model": source.state_dict()}, checkpoint_id=tmp_path / "saved")
    state = {"model": module.state_dict()}
    train(module, device, 2)
    dcp.load(state, checkpoint_id=tmp_path / "saved")
    if is_loaded_again:
        module.load_state_dict(state["model"])
    same(train(module, device, 3), train(source, device, 3))


@pytest.mark.parametrize("save", [dcp.save, lambda *given, **named: dcp.async_save(*given, **named).result()])
def test_a_vast_table_and_an_untouched_one_load_in_place(tmp_path, save):
    source, module = (bags(CPU, [(2**40, 4)] * 2, storage_dir=tmp_path / name, cache_bytes=1024) for name in "ab")
    source.set_weights(0, W[:2], [2**40 - 1, 3])
    module.set_weights(1, W[:1], [5])
    save(source.state_dict(), checkpoint_id=tmp_path / "saved")
    dcp.load(module.state_dict(), checkpoint_id=tmp_path / "saved")
    same(module.state_dict(), source.state_dict())
    assert module.state_dict()["table0.ids"].tolist() == [3, 2**40 - 1]


def test_a_distributed_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    module = patterned(CPU, [(8, 4), (8, 4)])
    good = copy.deepcopy(bags(CPU, [(8, 4), (8, 4)]).state_dict())
    for number, (change, message) in enumerate([(W[:3], r"\[3, 4\].*\[8, 4\]"), (W / 0, "not finite")]):
        dcp.save(good | {"table1.weight": change}, checkpoint_id=tmp_path / str(number))
        with pytest.raises(dcp.CheckpointException, match=message):
            dcp.load(module.state_dict(), checkpoint_id=tmp_path / str(number))
        same(module.get_weights(0), W)


def test_a_distributed_checkpoint_of_version_1_loads(tmp_path):
    module, saved = adam(CPU), torch.load(FILES / "state-1.pt", weights_only=True)
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(module.state_dict(), checkpoint_id=tmp_path)
    state = module.state_dict()
    assert [key for key in saved if not state[key].equal(saved[key])] == ["version"]


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile])
@pytest.mark.parametrize("options", [None, StateDictOptions(cpu_offload=True)])
def test_the_model_state_functions(tmp_path, wrap, options):
    def build(folder):
        module = bags(CPU, [(8, 4)] * 2, table_names=["user.id", "training"], storage_dir=tmp_path / folder, learning_rate=1)
        return module, wrap(torch.nn.Sequential(module, torch.nn.Linear(1, 1)))

    (source, source_model), (module, model), (other, other_model) = map(build, "abc")
    step(source, CPU)
    dcp.save(get_model_state_dict(source_model, options=options), checkpoint_id=tmp_path / "saved")
    dcp.load(state := get_model_state_dict(model, options=options), checkpoint_id=tmp_path / "saved")
    set_model_state_dict(other_model, state, options=options)
    assert row_7(module) == row_7(other) == [-1, -1]
    same(other_model.state_dict(), source_model.state_dict())


def test_a_state_does_not_keep_its_tables_alive(tmp_path):
    state = bags(CPU, [(8, 4)], Location.DEVICE, storage_dir=tmp_path).state_dict()
    state["table0.weight"].fill_(1)
    assert row_7(bags(CPU, [(8, 4)], Location.DEVICE, storage_dir=tmp_path)) == [0]
