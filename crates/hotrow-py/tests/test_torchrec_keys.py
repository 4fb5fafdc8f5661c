"""Keyed tables under TorchRec, over runs with different numbers of ranks."""

import copy
from pathlib import Path

import hotrow.torchrec as hr
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import run_on_ranks
from sharded import ADAM, CPU, ROWS, ROWWISE, Job, Model, one_rank
from support import close, same
from test_keys import key_of
from test_torchrec_resuming import mean_of_ranks, on_disk
from torchrec import PoolingType
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
BEFORE, AFTER, SAMPLES = range(6), range(6, 12), {"samples": 8}
# Table "c" has numbered rows.
KEYED = {"a": {"admit_after": 2, "expire_after": 3}, "b": {}}
MODELS = {
    "sums": {"model": {"is_weighted": True}, "fused": ADAM},
    "means": {"model": {"pooling": PoolingType.MEAN}, "fused": ROWWISE},
    "sequences": {"model": {"is_pooled": False}},
}


class KeyedJob(Job):
    def __init__(self, sharding, keyed=KEYED, **options):
        super().__init__(sharding, is_filled=False, keyed=keyed, **options)

    def batch(self, step, **options):
        batch = super().batch(step, **options)
        keyed = batch.sparse_features.values()[: batch.sparse_features.offset_per_key()[-2]]
        keyed.copy_(key_of(keyed))
        return batch

    def keys(self, table):
        """Each rank's keys of a table."""
        own = [each.keys(name).tolist() for each in self.tables for name in each.table_names if name.startswith(table)]
        dist.all_gather_object(found := [None] * dist.get_world_size(), own[0] if own else [])
        return found

    def outcome(self, steps, tables=KEYED, **options):
        losses = mean_of_ranks(self.train(steps, **SAMPLES, **options))
        return losses, [torch.tensor(sorted(key for keys in self.keys(table) for key in keys)) for table in tables]


def train_on_one_rank(rank, folder):
    for name, options in MODELS.items():
        job = KeyedJob("table_wise", **options)
        torch.save([job.outcome(BEFORE), job.outcome(AFTER)], folder / f"{name}.pt")


def train_on_two_and_save(rank, folder):
    for name, options in MODELS.items():
        for sharding in "table_wise", "row_wise":
            job = KeyedJob(sharding, **options)
            close(job.outcome(BEFORE), torch.load(folder / f"{name}.pt")[0])
            job.save(folder / f"{name}-{sharding}")
        assert [len(keys) > 4 for keys in job.keys("b")] == [True, True]
    job = KeyedJob("row_wise", **MODELS["sums"], kernel="fused_uvm_caching", cache_bytes=1 << 14)
    close(job.outcome(BEFORE, pipeline=TrainPipelineSparseDist), torch.load(folder / "sums.pt")[0])
    variable = [KeyedJob(sharding).train(BEFORE, is_variable=True) for sharding in ("table_wise", "row_wise")]
    close(*variable)


def share_max_keys(rank, folder):
    (job := KeyedJob("row_wise", {"a": {"max_keys": 5}, "b": None})).train(BEFORE)
    assert [*map(len, job.keys("a"))] == [2, 3]


def resume_from_stores(rank, folder):
    dense = []
    for steps, expected in zip((BEFORE, AFTER), torch.load(folder / "sums.pt")):
        job = KeyedJob("row_wise", **MODELS["sums"], **on_disk(folder / "stores"))
        unstored = job.model.module.dense, job.optimizer.optimizers[1][1]
        for each, state in zip(unstored, dense):
            each.load_state_dict(state)
        close(job.outcome(steps), expected)
        dense = [each.state_dict() for each in unstored]
        for tables in job.tables:
            tables.close()


def load_on_four(rank, folder):
    for name, options in MODELS.items():
        for saved, sharding in ("table_wise", "row_wise"), ("row_wise", "row_wise"), ("row_wise", "table_wise"):
            job = KeyedJob(sharding, **options)
            # A load must also take away the keys that the checkpoint lacks.
            job.train(range(20, 23), **SAMPLES)
            job.load(folder / f"{name}-{saved}")
            close(job.outcome(AFTER), torch.load(folder / f"{name}.pt")[1])


def test_any_sharding_and_a_resume_on_other_ranks_agree_with_one_rank(tmp_path):
    run_on_ranks([train_on_one_rank], tmp_path, 1)
    run_on_ranks([train_on_two_and_save, share_max_keys, resume_from_stores], tmp_path, 2)
    run_on_ranks([load_on_four], tmp_path, 4)


def test_one_rank_routes_and_saves_keys_on_any_device(device, tmp_path):
    with one_rank(device):
        whole, by_hash = (KeyedJob(sharding, device=device) for sharding in ("table_wise", "row_wise"))
        close(by_hash.outcome(BEFORE), whole.outcome(BEFORE))
        torch.save(by_hash.model.state_dict(), tmp_path / "state")
        other = KeyedJob("row_wise", device=device)
        other.model.load_state_dict(torch.load(tmp_path / "state", weights_only=False))
        same(other.keys("a"), by_hash.keys("a"))
        same(other.tables[0].get_weights(0), by_hash.tables[0].get_weights(0))


def test_copies_of_a_state_keep_the_keys_of_their_step(device, tmp_path):
    with one_rank(device):
        job, copied, loaded = (KeyedJob("row_wise", fused=ADAM, device=device) for _ in range(3))
        job.train(BEFORE, **SAMPLES)
        state = copy.deepcopy(job.state())
        writer, group = dcp.FileSystemWriter(tmp_path), dist.new_group(backend="gloo")
        saving = dcp.async_save(job.state(), storage_writer=writer, process_group=group)
        expected = job.outcome(AFTER)
        saving.result()
        copied.model.load_state_dict(state["model"])
        copied.optimizer.load_state_dict(state["optimizer"])
        loaded.load(tmp_path)
        for other in copied, loaded:
            other.model.fused_optimizer.set_optimizer_step(len(BEFORE))
            same(other.outcome(AFTER), expected)


def test_evaluation_reads_zeros_for_a_new_key_in_either_mode():
    with one_rank(CPU):
        job = KeyedJob("row_wise", kernel="fused_uvm_caching")
        for is_training in False, True:
            with torch.no_grad():
                assert not job.model.train(is_training).module.sparse(job.batch(0).sparse_features)["b"].any()


def test_version_1_of_the_saved_keys_loads():
    with one_rank(CPU):
        job, unbroken = (KeyedJob("row_wise", model={"rows": {"b": 5, "c": 1}}, keyed={"b": KEYED["a"]}) for _ in range(2))
        job.load(Path(__file__).with_name("files") / "torchrec-keys-1")
        unbroken.train(range(2), samples=2)
        assert job.tables[0].key_stats(0).waiting == 2 and len(job.keys("b")[0]) == 2
        close(job.outcome(AFTER, tables="b"), unbroken.outcome(AFTER, tables="b"))


def test_the_planner_gives_a_keyed_table_a_plan_that_it_can_have():
    with one_rank(CPU):
        model = DistributedModelParallel(Model(), sharders=[hr.EmbeddingBagCollectionSharder(keyed=[*ROWS])])
        assert {each.sharding_type for each in model.plan.plan["sparse"].values()} <= {"table_wise", "row_wise"}


def test_what_a_keyed_table_cannot_do_is_refused(tmp_path):
    with one_rank(CPU):
        with pytest.raises(NotImplementedError, match="table_wise or row_wise"):
            KeyedJob("column_wise")
        with pytest.raises(TypeError, match="the rules are admit_after"):
            KeyedJob("row_wise", {"a": {"admit": 2}})
        with pytest.raises(TypeError, match="give `expire_after` for each table"):
            KeyedJob("row_wise", fused={"expire_after": 2})
        with pytest.raises(ValueError, match="no table 'A'"):
            KeyedJob("row_wise", ["A"]).train(BEFORE)
        (keyed := KeyedJob("row_wise")).save(tmp_path / "keyed")
        (numbered := Job("row_wise")).save(tmp_path / "numbered")
        with pytest.raises(BaseException, match="is keyed, so it loads only"):
            keyed.load(tmp_path / "numbered")
        with pytest.raises(BaseException, match="load only into a table that its sharder has as `keyed`"):
            numbered.load(tmp_path / "keyed")
