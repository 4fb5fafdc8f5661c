"""The sharders against TorchRec's own, on two and four gloo ranks."""

import pytest
import torch.distributed as dist
import torchrec
from ranks import run_on_ranks
from sharded import ADAGRAD, ADAM, ROWWISE, SEQUENCES, SHARDINGS, TINY, Job
from support import close
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.distributed.train_pipeline import PrefetchTrainPipelineSparseDist

STEPS = range(4)
CACHED = {"kernel": "fused_uvm_caching"}


def assert_as_stock(sharding, model=None, fused=ADAGRAD, ours=None, **training):
    stock, job = Job(sharding, model, is_ours=False, fused=fused), Job(sharding, model, **{"fused": fused} | (ours or {}))
    expected = stock.train(STEPS, **training | {"pipeline": None})
    close(job.train(STEPS, **training), expected, rtol=0, msg=lambda text: f"{sharding}, {model}, {training}: {text}")
    close(job.whole("a"), stock.whole("a"))
    assert job.batches_looked_up() >= len(STEPS) and not stock.tables


def every_sharding(rank, folder):
    for sharding in *SHARDINGS, "mixed":
        assert_as_stock(sharding, fused=ROWWISE)
        assert_as_stock(sharding, {"is_weighted": True}, ours=CACHED, pipeline=TrainPipelineSparseDist)
        assert_as_stock(sharding, {"pooling": torchrec.PoolingType.MEAN}, ours=CACHED | {"storage_dir": folder / sharding})


def variable_batches(rank, folder):
    for sharding in "table_wise", "column_wise", "row_wise", "table_row_wise":
        assert_as_stock(sharding, fused=ROWWISE, is_variable=True)
    # A group for each table.
    apart = CACHED | {"fused": ROWWISE | {"use_one_tbe_per_table": True}}
    assert_as_stock("row_wise", fused=ROWWISE, ours=apart, is_variable=True, pipeline=PrefetchTrainPipelineSparseDist)


def sequences(rank, folder):
    for sharding in "table_wise", "column_wise", "row_wise", "mixed":
        assert_as_stock(sharding, SEQUENCES)
    assert_as_stock("row_wise", SEQUENCES, ours=CACHED, pipeline=TrainPipelineSparseDist)


def adam_is_the_same_however_it_is_sharded(rank, folder):
    """Some shards of the table of three rows get no id in some steps, and must count those too."""
    jobs = [Job(sharding, TINY, fused=ADAM, is_filled=False) for sharding in SHARDINGS]
    for job in jobs:
        job.train(range(8), samples=dist.get_world_size())
        close([job.whole(name) for name in "ac"], [jobs[0].whole(name) for name in "ac"])
        assert all(tables.iter == 8 for tables in job.tables)


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_losses_are_torchrecs(ranks, tmp_path):
    run_on_ranks([every_sharding, variable_batches, sequences, adam_is_the_same_however_it_is_sharded], tmp_path, ranks)
