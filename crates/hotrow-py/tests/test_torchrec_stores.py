"""The stores of a model with two collections, on one rank."""

import shutil
from pathlib import Path

import hotrow.torchrec as hr
import pytest
import torch
from sharded import CPU, Model, draw_batch, one_rank
from support import same
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.shard import shard
from torchrec.distributed.types import ShardingPlan

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
TABLES = {"first": {"a": 50}, "second": {"b": 37}}


@pytest.fixture(autouse=True)
def rank():
    with one_rank(CPU):
        yield


def planned(rows, folder, **fused):
    bags, sharder = Model(rows=rows).sparse, hr.EmbeddingBagCollectionSharder(fused, storage_dir=folder)
    ways = {name: plans.table_wise(0, compute_kernel="fused_uvm_caching") for name in rows}
    return bags, plans.construct_module_sharding_plan(bags, ways, sharder, 1, 1, "cpu"), sharder


def built(folder, tables=TABLES, **fused):
    each = {name: planned(rows, folder, **fused) for name, rows in tables.items()}
    model = torch.nn.ModuleDict({name: bags for name, (bags, _, _) in each.items()})
    plan, sharder = ShardingPlan({name: plan for name, (_, plan, _) in each.items()}), each[next(iter(each))][2]
    return DistributedModelParallel(model, plan=plan, sharders=[sharder])


def train(model):
    """The first collection is used twice in a step."""
    for name in "first", "first", "second":
        model.module[name](draw_batch(0, TABLES[name]).sparse_features).values().sum().backward()


def crash(model):
    for tables in hr.local_tables(model):
        tables._core.discard()


def steps_of(model):
    steps = [int(tables.iter) for tables in hr.local_tables(model)]
    crash(model)
    return steps


def test_a_crash_in_a_flush_resumes_only_if_no_store_had_flushed(tmp_path):
    train(model := built(tmp_path))
    model.state_dict()
    train(model)
    hr.local_tables(model)[0]._core.prepare_flush()
    crash(model)
    assert steps_of(built(tmp_path)) == [2, 1]
    train(model := built(tmp_path))
    hr.local_tables(model)[0].flush()
    crash(model)
    with pytest.raises(ValueError, match="'second' were not flushed with the rest"):
        built(tmp_path)


@pytest.mark.parametrize(
    ("lost", "message"),
    [("second", "is missing"), ("first/table_wise-0", "is missing"), ("shards.json", "does not list")],
)
def test_a_lost_store_does_not_start_afresh(tmp_path, lost, message):
    crash(built(tmp_path))
    shutil.move(tmp_path / "rank-0" / lost, tmp_path / "lost")
    with pytest.raises(ValueError, match=message):
        built(tmp_path)


def test_a_collection_may_be_added_and_not_renamed(tmp_path):
    with pytest.raises(TypeError, match="misspelt"):
        built(tmp_path, {"first": {"a": 9}}, misspelt=1)
    crash(built(tmp_path, {"first": TABLES["first"]}))
    train(model := built(tmp_path))
    for tables in hr.local_tables(model):
        tables.close()
    with pytest.raises(ValueError, match="has tables of 'renamed' under 'second'"):
        built(tmp_path, {"renamed": TABLES["second"]})
    assert steps_of(built(tmp_path)) == [2, 1]


def test_collections_with_no_names_have_stores_of_their_own(tmp_path):
    def opened():
        each = (planned(rows, tmp_path) for rows in TABLES.values())
        return [hr.local_tables(shard(bags, plan, sharder=sharder, device=CPU))[0] for bags, plan, sharder in each]

    for value, tables in enumerate(opened()):
        tables.set_weights(0, torch.full((1, 256), float(value)), [3])
        tables.close()
    same([tables.get_weights(0, [3]).mean().item() for tables in opened()], [0.0, 1.0])


def test_version_1_of_a_storage_dir_resumes(tmp_path):
    shutil.copytree(Path(__file__).with_name("files") / "torchrec-stores-1", tmp_path, dirs_exist_ok=True)
    [tables] = hr.local_tables(built(tmp_path, {"first": {"c": 3}}))
    assert (tables.iter, tables.get_weights(0, [1]).unique().tolist()) == (5, [7])
