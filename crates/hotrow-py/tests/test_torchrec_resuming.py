"""Checkpoints and stores of a sharded model, over runs with different numbers of ranks."""

import os
import re
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from ranks import run_on_ranks
from sharded import ADAGRAD, ADAM, ROWWISE, SEQUENCES, TINY, Job
from support import close
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

# All the runs share these samples out among their ranks. TorchRec averages the ranks' gradients.
SAMPLES, BEFORE, AFTER = {"samples": 8}, range(3), range(3, 6)
VAST = {"rows": {"a": 2**40, "b": 37}}


def on_disk(folder):
    return {"kernel": "fused_uvm_caching", "storage_dir": folder, "cache_bytes": 1000}


def mean_of_ranks(losses):
    dist.all_reduce(losses)
    return losses / dist.get_world_size()


def runs(folder):
    """For each checkpoint: the run that saves it on two ranks, and those that load it on four."""
    lazy, stock, disk = {"is_filled": False}, {"is_ours": False}, on_disk(folder)
    adam, vast = {"model": TINY, "fused": ADAM}, {"model": VAST, "fused": ADAM} | lazy | disk
    return {
        "adam": (("grid_shard", adam), [("column_wise", adam), ("row_wise", adam | disk)]),
        "ours": (("column_wise", {}), [("row_wise", stock), ("table_wise", stock)]),
        "stock": (("table_wise", {"fused": ROWWISE} | stock), [("row_wise", {"fused": ROWWISE} | disk)]),
        "disk": (("row_wise", lazy | disk), [("column_wise", lazy | disk), ("table_wise", lazy), ("grid_shard", stock)]),
        "vast": (("column_wise", vast), [("row_wise", vast)]),
    }


def job_of(run, name):
    sharding, options = run
    return Job(sharding, **options | ({"storage_dir": options["storage_dir"] / name} if "storage_dir" in options else {}))


def save_and_go_on(rank, folder):
    for name, (run, _) in runs(folder / "two").items():
        job = job_of(run, name)
        job.train(BEFORE, **SAMPLES)
        job.save(folder / name)
        losses = mean_of_ranks(job.train([*AFTER, *BEFORE], **SAMPLES))
        if rank == 0:
            torch.save(losses, folder / f"{name}.pt")


def load_and_go_on(rank, folder):
    for name, (_, loading) in runs(folder / "four").items():
        for number, run in enumerate(loading):
            job = job_of(run, f"{name}{number}")
            # A load must also undo the rows that the checkpoint does not list.
            job.train(AFTER, **SAMPLES)
            job.load(folder / name)
            losses = mean_of_ranks(job.train([*AFTER, *BEFORE], **SAMPLES))
            close(losses, torch.load(folder / f"{name}.pt"), msg=lambda text, run=run: f"{run}: {text}")


def test_a_run_resumed_on_other_ranks_agrees_with_an_unbroken_one(tmp_path):
    run_on_ranks([save_and_go_on], tmp_path, 2)
    assert sum(file.stat().st_size for file in (tmp_path / "vast").iterdir()) < 1 << 20
    run_on_ranks([load_and_go_on], tmp_path, 4)


def stored_job(folder, sharding="mixed", **options):
    return Job(sharding, SEQUENCES | {"tables_device": "cpu"}, False, fused=ADAGRAD, **on_disk(folder / "stores"), **options)


def flush_and_be_killed(rank, folder):
    job = stored_job(folder)
    job.train(BEFORE)
    dist.barrier()
    shutil.copytree(folder / f"stores/rank-{rank}", folder / f"earlier/rank-{rank}")
    torch.save([job.whole(name) for name in "ab"], folder / f"flushed-{rank}.pt")
    job.train(AFTER)
    if rank == 1:
        (folder / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    job.train(AFTER)


def resume(rank, folder):
    job = stored_job(folder)
    assert all(tables.is_resumed and tables.iter == len(BEFORE) for tables in job.tables)
    close([job.whole(name) for name in "ab"], torch.load(folder / "flushed-0.pt"), atol=0, rtol=0)
    for tables in job.tables:
        tables.close()


def refuse_to_resume(rank, folder):
    with pytest.raises(ValueError, match="another sharding plan"):
        stored_job(folder, "table_wise")
    own = folder / f"stores/rank-{rank}"
    if rank == 1:
        shutil.rmtree(own)
        shutil.copytree(folder / "earlier/rank-1", own, ignore=shutil.ignore_patterns("hotrow-scratch*", "hotrow-heart*"))
    with pytest.raises(ValueError, match=re.escape("different steps: 3 on rank 0, 0 on rank 1")):
        stored_job(folder)
    if rank == 1:
        shutil.rmtree(own)
    with pytest.raises(ValueError, match=r"ranks \[1\] have no stores"):
        stored_job(folder)
    if rank == 0:
        (own / "shards.json").write_text("{")
    with pytest.raises(ValueError, match=["shards.json is damaged", "rank 0 cannot resume"][rank]):
        stored_job(folder)


def level_the_steps_after_loading_one_table(rank, folder):
    source, job = Job("table_wise", fused=ADAM), Job("table_wise", fused=ADAM)
    source.train(BEFORE)
    key = "sparse.embedding_bags.a.weight"
    state = {"state": {key: source.optimizer.state_dict()["state"][key]} if rank == 0 else {}}
    torch.distributed.checkpoint.save(state, checkpoint_id=folder / "one")
    state = {"state": {key: job.optimizer.state_dict()["state"][key]} if rank == 0 else {}}
    torch.distributed.checkpoint.load(state, checkpoint_id=folder / "one")
    job.train(range(1))
    assert [int(tables.iter) for tables in job.tables] == [len(BEFORE) + 1]


def test_a_killed_rank_leaves_a_whole_flush_and_uneven_stores_are_refused(tmp_path):
    with pytest.raises((ProcessExitedException, ProcessRaisedException)):
        run_on_ranks([flush_and_be_killed], tmp_path)
    assert (tmp_path / "killed").exists()
    run_on_ranks([resume, refuse_to_resume, level_the_steps_after_loading_one_table], tmp_path)
