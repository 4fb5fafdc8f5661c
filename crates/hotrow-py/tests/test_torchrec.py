"""The sharders on one rank, on every backend. With CUDA tensors the rank uses NCCL."""

import functools
import io
import subprocess
import sys
from pathlib import Path

import hotrow.torch as ht
import hotrow.torchrec as hr
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from hotrow.torchrec import _checkpoint, _release
from sharded import ADAGRAD, ADAM, CPU, ROWS, ROWWISE, SEQUENCES, WIDTH, Job, Model, one_rank, shard
from support import close, same
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import ShardingEnv, TrainPipelineSparseDist, embedding_lookup
from torchrec.distributed.train_pipeline import PrefetchTrainPipelineSparseDist

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
STEPS, CACHED = range(5), {"kernel": "fused_uvm_caching"}
FILES = Path(__file__).with_name("files")


@pytest.fixture
def rank(device):
    with one_rank(device):
        yield device


@pytest.fixture
def cpu_rank():
    with one_rank(CPU):
        yield


@pytest.mark.parametrize("model", [{}, {"is_weighted": True}, SEQUENCES], ids=["pooled", "weighted", "sequences"])
@pytest.mark.parametrize("sharding", ["table_wise", "column_wise", "row_wise"])
def test_every_kernel_and_pipeline_has_torchrecs_losses(rank, model, sharding, tmp_path):
    # On the CPU, FBGEMM has no Adam.
    common = {"device": rank, "fused": ADAM if rank.type == "cuda" and sharding == "row_wise" else ROWWISE}
    # Nor has it the operator that removes repeated ids.
    common |= {"use_index_dedup": True} if rank.type == "cuda" and model is SEQUENCES and sharding == "row_wise" else {}
    expected = (stock := Job(sharding, model, is_ours=False, **common)).train(STEPS)
    for options, pipeline in [
        ({}, None),
        ({"kernel": "fused_uvm"}, TrainPipelineSparseDist),
        (CACHED, PrefetchTrainPipelineSparseDist),
        (CACHED | {"storage_dir": tmp_path}, TrainPipelineSparseDist),
    ]:
        job = Job(sharding, model, **common, **options)
        close(job.train(STEPS, pipeline), expected, rtol=0)
        close(job.whole("a"), stock.whole("a"))
        assert job.batches_looked_up() >= len(STEPS)


@pytest.mark.parametrize("sharding", ["table_wise", "column_wise", "row_wise"])
@pytest.mark.parametrize("model", [{"is_weighted": True}, {"pooling": torchrec.PoolingType.MEAN}], ids=["weighted", "mean"])
def test_variable_batches_have_the_losses_of_torchrec_on_the_cpu(device, model, sharding):
    with one_rank(CPU):
        stock = Job(sharding, model, is_ours=False, fused=ROWWISE)
        expected = stock.train(STEPS, is_variable=True), stock.whole("a")
    with one_rank(device):
        for options, pipeline in ({}, None), (CACHED, TrainPipelineSparseDist), (CACHED, PrefetchTrainPipelineSparseDist):
            job = Job(sharding, model, device=device, fused=ROWWISE, **options)
            close((job.train(STEPS, pipeline, is_variable=True).cpu(), job.whole("a").cpu()), expected)
            assert job.batches_looked_up() >= len(STEPS)


@pytest.mark.parametrize("pipeline", [TrainPipelineSparseDist, PrefetchTrainPipelineSparseDist])
def test_a_batch_is_fetched_once_and_before_the_step_before_it_ends(rank, pipeline):
    job, fetched = Job("table_wise", device=rank, **CACHED), []
    job.model.module.dense.weight.register_hook(lambda _: fetched.append(job.tables[0]._stepper.batches))
    # One object that is in the pipeline twice at once must not share a handle with itself.
    batches, pipeline = iter([job.batch(0).to(rank)] * 8), pipeline(job.model, job.optimizer, rank)
    losses = torch.stack([pipeline.progress(batches) for _ in STEPS])
    assert fetched == [step + 2 for step in STEPS]
    same(losses, Job("table_wise", device=rank).train([0] * len(STEPS)))
    job.model.eval()
    assert pipeline.progress(batches) == pipeline.progress(batches)
    assert job.tables[0].iter == len(STEPS)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_batch_that_is_changed_after_its_exchange_is_looked_up_as_changed(cpu_rank, is_in_place):
    def pooled(**options):
        job = Job("table_wise", **options)
        sparse = job.model.module.sparse
        exchanged = sparse.input_dist(context := sparse.create_context(), job.batch(0).sparse_features).wait().wait()
        exchanged[0]._values = exchanged[0].values().floor_divide_(2) if is_in_place else exchanged[0].values() // 2
        return sparse.compute(context, exchanged)

    close(pooled(**CACHED), pooled(is_ours=False))


def test_an_optimizer_in_backward_and_a_schedule_work_as_in_torchrec(rank):
    def weights(is_ours):
        model = Model()
        _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, [model.sparse.embedding_bags["a"].weight], {"lr": 0.01})
        job = Job("table_wise", model, is_ours=is_ours, device=rank)
        schedule = torch.optim.lr_scheduler.StepLR(job.model.fused_optimizer, 1, 0.5)
        for step in STEPS:
            job.train([step])
            schedule.step()
        return [job.whole(name) for name in ROWS], sorted(job.model.fused_optimizer.state_dict()["state"])

    (found, keys), (expected, expected_keys) = weights(True), weights(False)
    close(found, expected)
    assert keys == expected_keys


def test_initial_weights_follow_the_config_and_not_the_sharding(rank, tmp_path):
    def weights(sharding="table_wise", options=None, **config):
        return Job(sharding, config, False, device=rank, **(options or {})).whole("a")

    usual, bound = weights(), ROWS["a"] ** -0.5
    assert 0.99 * bound < usual.abs().max() <= bound and usual.unique().numel() > 0.99 * usual.numel()
    same(weights("column_wise"), usual)
    same(weights("column_wise", CACHED | {"storage_dir": tmp_path, "seed": 4}), weights(options={"seed": 4}))
    assert 1.9 < weights(init_fn=functools.partial(torch.nn.init.normal_, std=2)).std() < 2.1
    assert 1 <= weights("column_wise", weight_init_min=1, weight_init_max=2).min() < 1.01
    assert weights("column_wise", init_fn=lambda weight: weight.fill_(3)).unique() == 3
    with pytest.raises(ValueError, match="would write"):
        weights(options=CACHED | {"storage_dir": tmp_path / "vast"}, rows={"a": 2**44}, init_fn=torch.nn.init.ones_)


def test_a_reader_never_serves_a_shards_sums_as_its_means(cpu_rank, tmp_path):
    for sharding in "table_wise", "row_wise":
        job = Job(sharding, {"pooling": torchrec.PoolingType.MEAN}, storage_dir=tmp_path / sharding, **CACHED)
        job.model.state_dict()
    stores = {sharding: next(tmp_path.glob(f"{sharding}/rank-0/*/{sharding}-0")) for sharding in ("table_wise", "row_wise")}
    assert ht.load(stores["table_wise"], device="cpu").pooling_mode == ht.PoolingMode.MEAN
    with pytest.raises(ValueError, match="shards' sums"):
        ht.load(stores["row_wise"], device="cpu")
    with pytest.raises(ValueError, match="sharded model"):
        ht.load(tmp_path / "row_wise")


def test_a_step_counts_when_its_gradient_overflows(rank):
    job = Job("table_wise", device=rank, fused=ADAM, loss_scale=2)
    before = job.whole("a")
    (job.model(job.batch(0).to(rank))[0] * torch.inf).backward()
    same(job.whole("a"), before)
    job.train([1])
    assert job.tables[0].iter == 2


def test_a_checkpoint_is_made_of_bounded_pieces_and_loads_in_place(rank, tmp_path, monkeypatch):
    monkeypatch.setattr(_checkpoint, "PIECE_BYTES", 10 * WIDTH * 4)
    for name, options in ("host", CACHED), ("disk", CACHED | {"storage_dir": tmp_path / "stores"}):
        job = Job("table_wise", is_filled=False, device=rank, fused=ADAM, **options)
        job.train(STEPS)
        job.save(tmp_path / name)
        saved = dcp.FileSystemReader(tmp_path / name).read_metadata()
        assert max(each.length for each in saved.storage_data.values()) < 14 * WIDTH * 4
        other = Job("column_wise", device=rank, fused=ADAM)
        other.load(tmp_path / name)
        close(other.train(STEPS), job.train(STEPS))


def test_a_state_goes_through_torch_save_and_an_asynchronous_save(cpu_rank, tmp_path):
    job = Job("column_wise", is_filled=False, fused=ADAM, storage_dir=tmp_path / "stores", **CACHED)
    job.train(STEPS)
    torch.save(job.state(), file := io.BytesIO())
    saving, before = dcp.async_save(job.state(), storage_writer=dcp.FileSystemWriter(tmp_path / "async")), job.whole("a")
    expected = job.train(STEPS)
    saving.result()
    state, other = torch.load(io.BytesIO(file.getvalue()), weights_only=False), Job("column_wise", fused=ADAM)
    other.model.load_state_dict(dict(state["model"]))
    other.optimizer.load_state_dict(state["optimizer"])
    same(other.train(STEPS), expected)
    other.load(tmp_path / "async")
    same(other.whole("a"), before)
    with pytest.raises(ValueError, match="sharded in another way"):
        Job("table_wise").model.load_state_dict(state["model"])


def test_a_load_that_is_refused_or_stops_is_not_flushed(cpu_rank, tmp_path):
    source = Job("table_wise", is_filled=False, storage_dir=tmp_path / "source", seed=1, **CACHED)
    source.train(STEPS[:1])
    source.save(tmp_path / "saved")
    job = Job("table_wise", is_filled=False, storage_dir=tmp_path / "other", **CACHED)
    with pytest.raises(dcp.CheckpointException, match="`seed` 1 .* in the checkpoint, and .* `seed` 0"):
        job.load(tmp_path / "saved")
    Job("table_wise").save(tmp_path / "cut")
    file = next((tmp_path / "cut").glob("*.distcp"))
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    with pytest.raises(dcp.CheckpointException):
        job.load(tmp_path / "cut")
    with pytest.raises(RuntimeError, match="`flush` or `revert`"):
        job.tables[0].close()
    job.tables[0].revert()
    # A load that fails before it reads anything must not count against the next.
    Job("table_wise").save(tmp_path / "whole")
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"optimizer": job.optimizer, "z": torch.ones(1)}, checkpoint_id=tmp_path / "whole")
    dcp.load({"model": job.model}, checkpoint_id=tmp_path / "whole")
    job.tables[0].close()


def test_version_1_of_a_disk_tables_checkpoint_loads(cpu_rank, tmp_path):
    job = Job("column_wise", {"rows": {"c": 3}}, False, fused=ADAM, storage_dir=tmp_path, **CACHED)
    job.load(FILES / "torchrec-1")
    same(job.whole("c"), torch.load(FILES / "torchrec-1/weights.pt"))
    assert job.tables[0].iter == 1


def test_what_hotrow_does_not_serve_is_named(cpu_rank, monkeypatch):
    with pytest.warns(UserWarning, match="is not hotrow's, since its plan has the kernel 'dense'"):
        assert not hr.local_tables(shard(Model(), "table_wise", kernel="dense"))
    with pytest.raises(NotImplementedError, match="LAMB"):
        shard(Model(), "table_wise", fused=ADAGRAD | {"optimizer": "lamb"})
    with pytest.raises(NotImplementedError, match="meta"):
        shard(Model(), "table_wise").sharders[0].shard(
            Model().sparse, {}, ShardingEnv.from_local(1, 0), torch.device("meta")
        )
    with pytest.raises(ValueError, match="`storage_dir` is empty"):
        hr.EmbeddingCollectionSharder(storage_dir="")
    with pytest.raises(TypeError, match="`seed` is given both"):
        hr.EmbeddingCollectionSharder({"seed": 1}, seed=1)
    with pytest.raises(ValueError, match="id 99"):
        job = Job("table_wise")
        (batch := job.batch(0)).sparse_features.values()[0] = 99
        job.step(batch)
    monkeypatch.delattr(embedding_lookup.GroupedPooledEmbeddingsLookup, "_vbe_splits")
    with pytest.raises(ImportError, match=r"relies on `.*_vbe_splits`, which TorchRec 1\..* lacks"):
        _release.check_internals()


def test_hotrow_torch_imports_neither_torchrec_nor_fbgemm():
    program = "import sys, hotrow.torch; sys.exit(len({'torchrec', 'fbgemm_gpu'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", program], check=True)
