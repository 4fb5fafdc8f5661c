"""Change files, loading into tables that have changed, statistics and the log."""

import dataclasses
import json
import logging
import threading
import time

import hotrow.torch as ht
import pytest
import torch
from hotrow.torch import EmbOptimType, nn, optim
from support import bags, batch_of, close, pattern, patterned, same, step


def test_a_reader_and_a_module_follow_a_trainer(device, tmp_path):
    trainer = nn.Embedding(None, 4, expire_after=2, device=device)
    optimizer = optim.RowwiseAdagrad(trainer, lr=0.5)
    trainer.save_checkpoint(model := tmp_path / "model.safetensors")
    reader, module = ht.load(model, device=device), nn.Embedding(None, 4, device=device).requires_grad_(False)
    module.load_checkpoint(model)
    keys = torch.arange(-3, 9, device=device)
    for number in range(5):
        trainer(keys[2 * number :][:3]).sum().backward()
        optimizer.step()
        trainer.save_changes(path := tmp_path / f"{number}.safetensors")
        module.load_changes(path)
        assert (reader.catch_up(tmp_path), reader.steps) == (1, number + 1)
        with torch.no_grad():
            same([reader(keys), module(keys)], [trainer(keys)] * 2)
    assert module.keys().tolist() == [3, 4, 5, 6, 7]
    with pytest.raises(ValueError, match="already have number 5"):
        reader.load_changes(path)
    with pytest.raises(FileNotFoundError):
        reader.load_changes(tmp_path / "absent")


def test_lookups_on_other_threads_see_one_version(device, tmp_path):
    rows, versions = 20_000, 6
    trainer = bags(device, [(rows, 32)])
    for version in range(versions):
        trainer.set_weights(0, torch.full((rows, 32), float(version)))
        (trainer.save_changes if version else trainer.save_checkpoint)(tmp_path / f"{version}.safetensors")
    reader = ht.load(tmp_path / "0.safetensors", "int8", device=device, placement="host")
    ids, seen, is_over = torch.arange(0, rows, 7, device=device), [], threading.Event()

    def ask():
        while not is_over.is_set() or not seen or seen[-1] != [versions - 1]:
            seen.append(reader(ids).unique().tolist())

    asker = threading.Thread(target=ask, daemon=True)
    asker.start()
    assert reader.catch_up(tmp_path) == versions - 1
    is_over.set()
    asker.join(60)
    assert {len(each) for each in seen} == {1} and seen == sorted(seen) and not asker.is_alive()


def test_a_load_holds_up_no_other_module(device, tmp_path):
    loading, serving = bags(device, [(600_000, 64)]), patterned(device)
    loading.save_checkpoint(path := tmp_path / "model")
    batch, spans = batch_of(device, [7]), []
    serving(*batch)

    def load():
        for _ in range(3):
            start = time.perf_counter()
            loading.load_checkpoint(path)
            spans.append((start, time.perf_counter()))

    loader, answered = threading.Thread(target=load), []
    loader.start()
    with torch.no_grad():
        while loader.is_alive():
            same(serving(*batch).cpu(), pattern(0, 8)[7:])
            answered.append(time.perf_counter())
    # Behind one lock for the device, at most one lookup at each end of a load would return within it.
    assert max(sum(start < moment < end for moment in answered) for start, end in spans) > 10


def test_each_change_of_a_model_takes_one_argument(device, tmp_path):
    old = patterned(device, [(8, 4), (8, 4)], table_names=["a", "b"], optimizer=EmbOptimType.ADAM)
    old.save_checkpoint(path := tmp_path / "model")

    def loaded(names, optimizer=EmbOptimType.ADAM, is_frozen=False, rows=8, **arguments):
        new = bags(device, [(rows, 4)] * len(names), table_names=[*names], optimizer=optimizer)
        new.requires_grad_(not is_frozen).load_checkpoint(path, **arguments)
        return new

    with pytest.raises(ValueError, match=r'no table "c".*row count of table "a".*also has table "b".*optimizer is Adam'):
        loaded("ac", EmbOptimType.EXACT_SGD, rows=7)
    for new in (
        loaded("ab", rows=20),
        loaded("b", skip_extra_tables=True),
        loaded("abc", keep_missing_tables=True),
        loaded("xb", rename={"a": "x"}),
        loaded("ab", EmbOptimType.EXACT_ADAGRAD, reset_optimizer=True),
        loaded("ab", EmbOptimType.EXACT_SGD, is_frozen=True),
    ):
        same(new.get_weights("b")[:8], pattern(1, 8))
    with pytest.raises(ValueError, match="reset_optimizer"):
        loaded("ab", EmbOptimType.EXACT_SGD)
    with pytest.raises(ValueError, match="two tables one name"):
        loaded("ab", rename={"a": "b", "b": "b"})


def test_statistics_are_named(device, tmp_path):
    module = patterned(device, [(8, 4), (9, 4)], table_names=["user", "item"], cache_bytes=4096, storage_dir=tmp_path)
    for _ in range(3):
        step(module, device)
    module.flush()
    stats = module.stats()
    item = stats.tables["item"]
    assert (item.cache.hits, item.cache.misses, item.placement, item.total_bytes, item.keys) == (2, 1, "disk", 144, None)
    assert (stats.steps, stats.cache.hit_rate, stats.device_bytes) == (3, 2 / 3, module.memory_use().device_bytes)
    assert json.loads(json.dumps(dataclasses.asdict(stats)))["disk_bytes"] > 0
    served = ht.load(tmp_path, device=device).stats()
    assert (served.steps, [*served.tables]) == (3, ["item", "user"])
    module.close()


def test_each_long_call_logs_its_size_and_time(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "hotrow"):
        module = patterned(torch.device("cpu"), storage_dir=tmp_path / "store")
        module.flush()
        module.save_checkpoint(tmp_path / "model")
        module.load_checkpoint(tmp_path / "model")
        module.save_changes(tmp_path / "changes")
        ht.load(tmp_path / "model", device="cpu").load_changes(tmp_path / "changes")
    module.close()
    lines = [record.getMessage() for record in caplog.records if record.levelno == logging.INFO][:7]
    assert [line.split()[1] for line in lines] == ["building", "flushing", "saving", "loading", "saving", "opening", "loading"]
    assert all(line.startswith("finished") and "B in " in line and line.endswith("s") for line in lines), lines


def test_rows_are_read_in_chunks(device, tmp_path):
    module, keyed = patterned(device, [(10, 4)]), nn.Embedding(None, 4, device=device)
    keyed.set_weights(pattern(0, 10), torch.arange(-5, 5))
    module.save_checkpoint(tmp_path / "numbered")
    keyed.save_checkpoint(tmp_path / "keyed")
    readers = [ht.load(tmp_path / name, device=device) for name in ("numbered", "keyed")]
    of_readers = [reader.iter_weights(reader.features[0].table, 4) for reader in readers]
    for first, chunks in zip([0, -5] * 2, [module.iter_weights(0, 4), keyed.iter_weights(4), *of_readers]):
        ids, weights = zip(*chunks)
        assert [len(each) for each in ids] == [4, 4, 2] and torch.cat(ids).tolist() == [*range(first, first + 10)]
        close(torch.cat(weights).cpu(), pattern(0, 10))
    with pytest.raises(ValueError, match="at least one row"):
        module.iter_weights(0, 0)


def test_a_checkpoint_that_no_server_sees_starts_no_run(tmp_path):
    table = nn.Embedding(8, 4, storage_dir=tmp_path / "store")
    table.save_checkpoint(tmp_path / "model")
    table.set_weights(pattern(0, 8), torch.arange(8))
    # The optimizer's state reaches the store through a checkpoint of the module's own.
    optim.Adagrad(table, lr=0.5)
    with pytest.raises(ValueError, match="save one first"):
        table.save_changes(tmp_path / "changes")
    assert not (tmp_path / "changes").exists()
    table.close()
