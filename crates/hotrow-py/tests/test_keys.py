"""Keyed tables, in `EmbeddingBags` and in `nn`."""

import copy
import pickle
from pathlib import Path

import hotrow.torch as ht
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hotrow.torch import EmbeddingLocation as Location
from hotrow.torch import KeyStats
from support import CACHED, bags, batch_of, close, same

CPU, FILES = torch.device("cpu"), Path(__file__).with_name("files")
EDGES = [-(2**63), -1, 0, 1, 1 + 2**48, 2**63 - 1]
RULES = {"admit_after": 2, "expire_after": 5, "max_keys": 12}


def key_of(ids):
    """A key for each id, spread over all of int64."""
    return (ids + 1) * (0xD1B54A32D192ED03 - 2**64)


def ids_of(step):
    """They drift, so that keys come and go."""
    return torch.randint(2 * step, 2 * step + 20, (8, 3), generator=torch.Generator().manual_seed(step))


def ruled(device, location=CACHED, **options):
    """A keyed table with every rule, and a numbered one."""
    defaults = {"optimizer": ht.EmbOptimType.ADAM, "initial_bound": 0.5, "seed": 3, "table_names": ["keyed", "numbered"]}
    return bags(device, [(None, 4), (100, 4)], location, **defaults | RULES | {"cache_bytes": 256} | options)


def train(module, device, steps):
    outputs = []
    for step in steps:
        outputs.append(module(*batch_of(device, *key_of(ids_of(step)).tolist(), *ids_of(step).tolist())))
        outputs[-1].square().sum().backward()
    return torch.stack(outputs).detach(), module.keys("keyed"), module.get_weights("keyed")


def train_nn(table, optimizer, steps, keys=key_of):
    for step in steps:
        optimizer.zero_grad()
        (table(keys(ids_of(step)).to(next(table.parameters()).device)) - 1).square().sum().backward()
        optimizer.step()


@pytest.mark.parametrize("location", [Location.DEVICE, CACHED])
def test_a_key_gets_a_row_by_being_trained(device, location):
    module = bags(device, [(None, 2)], location, learning_rate=1.0, initial_bound=0.5, seed=1)
    batch = batch_of(device, *[[key] for key in EDGES])
    with torch.no_grad():
        same(module(*batch), torch.zeros(6, 2))
    first = module(*batch).detach()
    assert len(first.unique()) == 12 and module.keys(0).tolist() == []
    module(*batch).backward(gradient := torch.arange(12.0, device=device).view(6, 2))
    assert module.keys(0).tolist() == EDGES and module.key_stats(0) == KeyStats(6, 0, 6, 0, 0)
    close(module.get_weights(0), first - gradient)
    same(module.get_weights(0, [7, -1]), torch.stack([torch.zeros(2), module.get_weights(0)[1]]))


def test_int32_keys_keep_their_sign(device):
    module = bags(device, [(None, 2)])
    module(*(each.int() for each in batch_of(device, [-5, 5]))).sum().backward()
    assert module.keys(0).tolist() == [-5, 5]


def test_each_table_has_its_own_rules(device):
    module = bags(device, [(None, 1)] * 3, admit_after=[2, None, None], expire_after=[None, 1, None], max_keys=[None, 9, 2])
    for keys in [1, 1, 2], [3], [4]:
        module(*batch_of(device, keys, keys, keys)).sum().backward()
    assert [module.keys(table).tolist() for table in range(3)] == [[1], [4], [3, 4]]
    stats = [KeyStats(1, 3, 1, 0, 0), KeyStats(1, 0, 4, 3, 0), KeyStats(2, 0, 4, 0, 2)]
    assert [module.key_stats(table) for table in range(3)] == stats


@pytest.mark.parametrize("placement", ["device", "host", "disk"])
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_keys_train_as_pytorch_trains_numbered_rows(device, tmp_path, placement, kind):
    stock, keys = getattr(torch.nn, kind)(60, 4), key_of(torch.arange(60))
    store = {"storage_dir": tmp_path} if placement == "disk" else {}
    with getattr(ht.nn, kind)(None, 4, device=device, placement=placement, **store) as table:
        table.set_weights(stock.weight.detach(), keys)
        train_nn(table, ht.optim.Adagrad(table, lr=0.1), range(8))
        train_nn(stock, torch.optim.Adagrad(stock.parameters(), lr=0.1), range(8), torch.clone)
        close(table.get_weights(keys), stock.weight.detach())


def test_padding_reads_zeros_and_is_no_key(device):
    rows, sums = (kind(None, 2, padding_idx=-7, device=device) for kind in (ht.nn.Embedding, ht.nn.EmbeddingBag))
    optimizer, ids = ht.optim.SGD([rows, sums], lr=0.1), torch.tensor([[-7, 3], [-7, -7]], device=device)
    for _ in range(2):
        outputs = rows(ids), sums(ids)
        assert [each.abs().sum(-1).bool().tolist() for each in outputs] == [[[False, True], [False, False]], [True, False]]
        sum(each.sum() for each in outputs).backward()
        optimizer.step()
    assert rows.keys().tolist() == sums.keys().tolist() == [3]


@pytest.mark.parametrize("is_prefetched_for_training", [False, True])
def test_a_prefetch_does_not_change_what_a_new_key_reads(device, is_prefetched_for_training):
    module, batch = bags(device, [(None, 2)], initial_bound=0.5), batch_of(device, [5])
    for is_training in False, True:
        module.train(is_prefetched_for_training).prefetch(*batch)
        with torch.set_grad_enabled(is_training):
            assert module(*batch).bool().tolist() == [[is_training] * 2]


def test_pruning_adds_no_key():
    module = bags(CPU, [(None, 2)])
    module.set_weights(0, torch.ones(2, 2), [-1, 4])
    module.reset_embedding_weight_momentum(*map(torch.tensor, ([-1, 3], [0, 2], [0], [0])))
    assert (module.keys(0).tolist(), module.get_weights(0).tolist()) == ([-1, 4], [[0, 0], [1, 1]])


def test_the_default_cache_of_narrow_rows_is_small():
    specs = [(None, 4, CACHED, ht.ComputeDevice.CPU)] * 26
    assert ht.EmbeddingBags.memory_needed(specs, ids_per_batch=1000).device_bytes < 1 << 30


def test_a_step_that_is_skipped_adds_no_key(device):
    table = ht.nn.Embedding(None, 2, device=device)
    optimizer = ht.optim.SGD(table, lr=0.1)
    for key in 1, 2:
        optimizer.zero_grad()
        table(torch.tensor([key], device=device)).sum().backward()
    optimizer.step()
    assert table.keys().tolist() == [2]


def by_state(source, module, folder):
    torch.save(source.state_dict(), folder / "state")
    module.load_state_dict(torch.load(folder / "state", weights_only=True))
    return module


def by_checkpoint(source, module, folder):
    source.save_checkpoint(folder / "checkpoint")
    module.load_checkpoint(folder / "checkpoint")
    return module


def by_safetensors(source, module, folder):
    from safetensors.torch import save_file

    save_file(source.state_dict(), folder / "state")
    module.load_checkpoint(folder / "state")
    return module


def by_distributed_checkpoint(source, module, folder):
    dcp.save({"tables": source}, checkpoint_id=folder / "saved")
    dcp.load({"tables": module}, checkpoint_id=folder / "saved")
    return module


def in_place(source, module, folder):
    dcp.save(source.state_dict(), checkpoint_id=folder / "saved")
    dcp.load(state := module.state_dict(), checkpoint_id=folder / "saved")
    module.load_state_dict(state)
    return module


def by_pickle(source, module, folder):
    return pickle.loads(pickle.dumps(source))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", [by_state, by_checkpoint, by_safetensors, by_distributed_checkpoint, in_place, by_pickle])
def test_a_resumed_run_is_the_unbroken_one(device, tmp_path, way):
    source, other = ruled(device), ruled(device, Location.DEVICE, seed=4, cache_bytes=None)
    train(source, device, range(7))
    train(other, device, range(20, 22))
    stats = source.key_stats(0)
    assert min(stats.keys, stats.waiting, stats.expiries + stats.evictions) > 0
    same(train(way(source, other, tmp_path), device, range(7, 14)), train(source, device, range(7, 14)))


def test_a_store_resumes(device, tmp_path):
    with ruled(device, storage_dir=tmp_path) as module:
        train(module, device, range(7))
    train(unbroken := ruled(device), device, range(7))
    with ruled(device, storage_dir=tmp_path) as module:
        same(train(module, device, range(7, 14)), train(unbroken, device, range(7, 14)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("is_distributed", [False, True])
def test_a_table_and_its_optimizer_resume(device, tmp_path, is_distributed):
    source, other = (ht.nn.EmbeddingBag(None, 4, device=device, **RULES) for _ in range(2))
    jobs = [{"table": table, "optimizer": ht.optim.Adam(table, lr=0.1)} for table in (source, other)]
    train_nn(*jobs[0].values(), range(7))
    train_nn(*jobs[1].values(), range(20, 22))
    if is_distributed:
        dcp.save(jobs[0], checkpoint_id=tmp_path)
        dcp.load(jobs[1], checkpoint_id=tmp_path)
    else:
        torch.save({name: each.state_dict() for name, each in jobs[0].items()}, tmp_path / "state")
        for name, state in reversed(torch.load(tmp_path / "state", weights_only=True).items()):
            jobs[1][name].load_state_dict(state)
    for job in jobs:
        train_nn(*job.values(), range(7, 14))
    same(other.state_dict(), source.state_dict())


def test_moments_that_were_loaded_first_are_in_a_checkpoint_before_any_step(tmp_path):
    source, between, other = tables = [ht.nn.Embedding(None, 4) for _ in range(3)]
    trained, loaded, resumed = map(ht.optim.Adam, tables)
    train_nn(source, trained, range(2))
    loaded.load_state_dict(trained.state_dict())
    between.load_state_dict(source.state_dict())
    between.save_checkpoint(tmp_path / "checkpoint")
    other.load_checkpoint(tmp_path / "checkpoint")
    same(resumed.state_dict()["state"], trained.state_dict()["state"])


def test_moments_without_their_keys_are_refused():
    source, other = (ht.nn.Embedding(None, 4) for _ in range(2))
    train_nn(source, trained := ht.optim.Adam(source), range(1))
    (optimizer := ht.optim.Adam(other)).load_state_dict(trained.state_dict())
    with pytest.raises(ValueError, match="load the model's state too"):
        train_nn(other, optimizer, range(1))


def test_a_table_keeps_its_keys_through_copies_and_conversions(device):
    table = ht.nn.Embedding(None, 4, **RULES)
    train_nn(table, ht.optim.SGD(table, lr=0.1), range(7))
    state = {key: each.clone() for key, each in table.state_dict().items()}
    assert len(state["ids"]) and len(state["waiting"])
    with torch.device("meta"):
        empty = ht.nn.Embedding(None, 4, **RULES)
    empty.load_state_dict(state, assign=True)
    for other in empty, copy.deepcopy(table), table.to(device):
        same(dict(other.state_dict()), state)
    same(dict(table.half().state_dict()), state | {"weight": state["weight"].half()})


@pytest.mark.parametrize("is_pickle", [False, True])
def test_version_3_of_the_state_loads_whole(is_pickle):
    saved = torch.load(FILES / "state-3.pt", weights_only=True)
    if is_pickle:
        module = pickle.loads((FILES / "module-3.pickle").read_bytes())
    else:
        (module := ruled(CPU)).load_state_dict(saved)
    same(dict(module.state_dict()), saved)
    train(unbroken := ruled(CPU), CPU, range(7))
    close(train(module, CPU, range(7, 10)), train(unbroken, CPU, range(7, 10)))


def test_a_keyed_table_compiles_whole(device):
    table = ht.nn.Embedding(None, 4, device=device)
    compiled = torch.compile(twin := copy.deepcopy(table), fullgraph=True, backend="aot_eager")
    train_nn(table, ht.optim.SGD(table, lr=0.1), range(3))
    train_nn(compiled, ht.optim.SGD(twin, lr=0.1), range(3))
    same(twin.state_dict(), table.state_dict())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bags(CPU, [(5, 2)], admit_after=2), ValueError, "no table is keyed"),
        (lambda: bags(CPU, [(5, 2), (None, 2)], max_keys=[3, 3]), ValueError, "is not keyed"),
        (lambda: bags(CPU, [(None, 2)], max_keys=[3, 3]), ValueError, "2 values for 1 tables"),
        (lambda: bags(CPU, [(None, 2)], expire_after=0), ValueError, "expire_after"),
        (lambda: bags(CPU, [(None, 2)], admit_after=2**40), ValueError, f"`admit_after` is {2**40}"),
        (lambda: bags(CPU, [(None, 2)], expected_keys=2**60), ValueError, "expected_keys"),
        (lambda: bags(CPU, [(None, 2)], max_keys=1.5), TypeError, "max_keys"),
        (lambda: setattr(ht.nn.Embedding(None, 2), "max_keys", 1), NotImplementedError, "changing `max_keys`"),
        (lambda: bags(CPU, [(5, 2)]).keys(0), ValueError, "not keyed"),
        (lambda: bags(CPU, [(None, 2)]).split_embedding_weights()[0].sum(), NotImplementedError, "get_weights"),
        (lambda: ht.nn.Embedding(None, 2).weight.data.normal_(), NotImplementedError, "get_weights"),
        (lambda: ht.nn.Embedding(None, 2).load_state_dict({"weight": torch.ones(3, 2)}), RuntimeError, "keyed"),
        (lambda: ht.nn.Embedding(3, 2).load_state_dict(ht.nn.Embedding(None, 2).state_dict()), RuntimeError, "mismatch"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
