"""One server that follows all the ranks of a sharded model."""

import shutil
import subprocess
import sys
from pathlib import Path

import hotrow.torch as ht
import hotrow.torchrec as hr
import pytest
import torch
import torch.distributed as dist
from ranks import run_on_ranks
from sharded import FEATURES, ROWWISE, SEQUENCES, SHARDINGS, Job
from support import close, same
from test_torchrec_keys import KeyedJob
from torchrec import PoolingType

FIXTURE = Path(__file__).parent / "files" / "torchrec-shards-1"


def assert_level(job, reader):
    features = job.batch(2).sparse_features
    with torch.no_grad():
        found = job.model.module.sparse(features)
    served = reader(features.values(), features.offsets())
    if job.model.module.is_pooled:
        close(served, torch.cat([found[name] for table in job.rows for name in FEATURES[table]], 1))
    else:
        close(served, torch.cat([found[name].values() for name in features.keys()]))  # noqa: SIM118


def follows(job, folder):
    job.train(range(1))
    hr.save_weights(job.model, folder / "base")
    reader = ht.load(folder / "base", device="cpu")
    for step in range(1, 6):
        assert_level(job, reader)
        job.train([step])
        hr.save_changes(job.model, folder / f"changes-{step}")
        assert (reader.catch_up(folder), reader.steps) == (1, step + 1)
        dist.barrier()
    assert_level(job, reader)
    hr.save_weights(job.model, folder / "last")
    quantized = ht.load(folder / "base", "int8", device="cpu")
    assert quantized.catch_up(folder) == 5
    for table in job.rows:
        same([*quantized.iter_weights(table)], [*ht.load(folder / "last", "int8", device="cpu").iter_weights(table)])


def every_sharding(rank, folder):
    for sharding in *SHARDINGS, "mixed":
        follows(Job(sharding, fused=ROWWISE), folder / sharding)
    on_disk = {"kernel": "fused_uvm_caching", "is_filled": False}
    for sharding in "column_wise", "row_wise":
        job = Job(sharding, {"pooling": PoolingType.MEAN}, storage_dir=folder / f"stores-{sharding}", **on_disk)
        follows(job, folder / f"disk-{sharding}")
    follows(Job("row_wise", {"rows": {"a": 50, "b": 37, "c": 1}}), folder / "tiny")
    follows(Job("row_wise", SEQUENCES), folder / "sequences")
    follows(KeyedJob("row_wise"), folder / "keyed")


def a_failure_is_raised_on_every_rank(rank, folder):
    job = Job("table_wise")
    with pytest.raises(ValueError, match="save one first"):
        hr.save_changes(job.model, folder / "early")
    (folder / "blocked" / "rank-1-0.safetensors").mkdir(parents=True, exist_ok=True)
    dist.barrier()
    with pytest.raises(OSError if rank else RuntimeError):
        hr.save_weights(job.model, folder / "blocked")
    assert not (folder / "blocked" / "hotrow-shards.json").exists()


def test_one_server_takes_every_ranks_changes(tmp_path):
    run_on_ranks([every_sharding, a_failure_is_raised_on_every_rank], tmp_path)
    run, keyed = tmp_path / "row_wise", tmp_path / "keyed"
    reader = ht.load(run / "base", device="cpu")
    shutil.copy(run / "changes-2" / "rank-1-0.safetensors", run / "changes-1")
    with pytest.raises(ValueError, match="not saved together"):
        reader.load_changes(run / "changes-1")
    (run / "changes-1" / "rank-1-0.safetensors").unlink()
    with pytest.raises(OSError, match="rank-1-0"):
        reader.load_changes(run / "changes-1")
    assert reader.steps == 1

    merged = tmp_path / "merged"
    subprocess.run([sys.executable, "-m", "hotrow", "convert", keyed / "base", merged, "--changes", keyed], check=True)
    for table in "abc":
        same(*([*ht.load(path, device="cpu").iter_weights(table)] for path in (merged, keyed / "last")))


def test_folders_of_version_1_open():
    reader = ht.load(FIXTURE / "base", device="cpu")
    same(next(reader.iter_weights("item"))[1], torch.arange(12.0).view(3, 4))
    assert reader.catch_up(FIXTURE) == 1
    same(next(reader.iter_weights("item"))[1], torch.arange(12.0).view(3, 4) - torch.tensor([[0], [0], [2]]))
