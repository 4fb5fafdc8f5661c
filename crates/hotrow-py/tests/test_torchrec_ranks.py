"""The sharders against TorchRec's own, on two and four gloo ranks."""

import dataclasses
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torchrec
from ranks import run_on_ranks
from sharded import ADAGRAD, ADAM, ROWWISE, SEQUENCES, SHARDINGS, TINY, Job, Model
from support import close
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.distributed.train_pipeline import PrefetchTrainPipelineSparseDist

STEPS = range(4)
CACHED = {"kernel": "fused_uvm_caching"}
MEAN, SUM = torchrec.PoolingType.MEAN, torchrec.PoolingType.SUM
# TorchRec's means are wrong under these shardings, so it runs under others.
RIGHT_MEANS = {"grid_shard": "table_wise", "mixed": ("table_wise", "table_wise", "data_parallel")}


def assert_as_stock(sharding, model=None, fused=ADAGRAD, ours=None, stock_sharding=None, **training):
    stock = Job(stock_sharding or sharding, model, is_ours=False, fused=fused)
    job = Job(sharding, model, **{"fused": fused} | (ours or {}))
    expected = stock.train(STEPS, **training | {"pipeline": None})
    close(job.train(STEPS, **training), expected, rtol=0, msg=lambda text: f"{sharding}, {model}, {training}: {text}")
    close(job.whole("a"), stock.whole("a"))
    assert job.batches_looked_up() >= len(STEPS) and not stock.tables


def every_sharding(rank, folder):
    for sharding in *SHARDINGS, "mixed":
        assert_as_stock(sharding, fused=ROWWISE)
        assert_as_stock(sharding, {"is_weighted": True}, ours=CACHED, pipeline=TrainPipelineSparseDist)
        on_disk = CACHED | {"storage_dir": folder / sharding}
        assert_as_stock(sharding, {"pooling": MEAN}, ours=on_disk, stock_sharding=RIGHT_MEANS.get(sharding))


def pooled_under(plan, is_weighted, is_variable, is_ours=True):
    """Table "c" sums the feature of which "b" takes the mean."""
    model = Model(is_weighted=is_weighted, pooling=MEAN)
    a, b, c = model.sparse.embedding_bag_configs()
    c = dataclasses.replace(c, num_embeddings=b.num_embeddings, feature_names=["b", "c"], pooling=SUM)
    model.sparse = torchrec.EmbeddingBagCollection([a, b, c], is_weighted, torch.device("meta"))
    job = Job(plan, model, is_ours=is_ours)
    return job.model.module.sparse(job.batch(0, is_variable=is_variable).sparse_features).to_dict()


def means_are_the_same_under_every_plan(rank, folder):
    plans = [
        ("row_wise", "table_row_wise", "row_wise"),
        ("column_wise", "row_wise", "table_wise"),
        ("table_row_wise", "column_wise", "row_wise"),
    ]
    for is_weighted, is_variable in product([False, True], repeat=2):
        # On the CPU, FBGEMM has no variable batches for several groups of tables. TorchRec has none for a grid.
        expected = pooled_under("table_wise", is_weighted, is_variable, is_ours=is_variable)
        for plan in plans if is_variable else [*plans, ("grid_shard", "row_wise", "grid_shard")]:
            case = f"{plan}, {is_weighted=}, {is_variable=}"
            close({case: pooled_under(plan, is_weighted, is_variable)}, {case: expected})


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
    run_on_ranks(
        [
            every_sharding,
            means_are_the_same_under_every_plan,
            variable_batches,
            sequences,
            adam_is_the_same_however_it_is_sharded,
        ],
        tmp_path,
        ranks,
    )
