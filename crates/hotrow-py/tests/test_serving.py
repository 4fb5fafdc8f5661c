"""`hotrow.torch.load`, and its readers."""

import copy
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import hotrow.torch as ht
import pytest
import torch
from conftest import need
from support import bags, batch_of, close, moved, pattern, patterned, random_batch, same, shifted, step, strided

SHAPES = [(50, 8), (70, 12)]
PLACEMENTS = ["device", "host", "disk"]


@pytest.fixture
def trained(device, tmp_path):
    """A module with three features, whose tables are in `tmp_path / "model"`."""
    module = bags(device, SHAPES, feature_table_map=[1, 0, 1], initial_bound=1.0, pooling_mode=ht.PoolingMode.MEAN)
    module(*moved(device, *random_batch([70, 50, 70], 9))).sum().backward()
    module.save_checkpoint(tmp_path / "model")
    return module.requires_grad_(False)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_threads_get_the_bits_of_the_trained_module(device, trained, tmp_path, placement):
    reader = ht.load(tmp_path / "model", device=device, placement=placement, cache_bytes=2000)
    assert (reader.steps, reader.pooling_mode) == (1, ht.PoolingMode.MEAN)
    assert reader.features[1] == ht.Feature("table0", 50, 8, ht.SparseType.FP32, placement)
    requests = []
    for samples, dtype in (0, torch.int64), (1, torch.int32), (5, torch.int64), (1500, torch.int32):
        ids, offsets = moved(device, *random_batch([70, 50, 70], samples, dtype))
        requests += [(ids, offsets, None), (strided(ids), shifted(offsets), torch.rand(len(ids), device=device).double())]
    expected = [trained(*request) for request in requests]

    def serve(thread):
        for request, pooled in list(zip(requests, expected))[:: (-1) ** thread]:
            with pytest.raises(ValueError, match=f"id {50 + thread} .*table0"):
                reader(torch.tensor([0, 50 + thread, 0], device=device))
            output = reader(*request)
            assert output.device == pooled.device and not output.requires_grad
            same(output, pooled)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(serve, range(4)))


@pytest.mark.parametrize("precision, error", [("int8", 0.005), (ht.SparseType.INT4, 0.08), ("fp16", 0.001)])
def test_it_quantizes_on_the_way(device, trained, tmp_path, precision, error):
    reader = ht.load(tmp_path / "model", precision, device=device, output_dtype=torch.float16)
    request = moved(device, *random_batch([70, 50, 70], 40))
    assert reader.features[0].precision == ht.SparseType(precision) and reader(*request).dtype == torch.float16
    assert error / 10 < (reader(*request) - trained(*request)).abs().max() < error + 0.001


def test_it_follows_the_flushes_of_a_live_trainer(device, tmp_path):
    trainer = patterned(device, storage_dir=tmp_path)
    trainer.flush()
    step(trainer, device)
    reader, request = ht.load(tmp_path, device=device), batch_of(device, [7])
    assert (reader.refresh(), reader.steps, reader(*request)[0, 0]) == (False, 0, 70)
    trainer.flush()
    assert (reader(*request)[0, 0], reader.refresh(), reader.steps, reader(*request)[0, 0]) == (70, True, 1, 69)
    trainer.close()


@pytest.mark.skipif(os.name != "posix", reason="it needs users and permissions")
def test_it_opens_a_store_that_it_cannot_write(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(store := tmp_path_factory.mktemp("store"))
    patterned(torch.device("cpu"), storage_dir=store).close()
    paths = [store, *store.rglob("*")]
    # Root may write anything, so it becomes another user, who must be able to reach the store.
    user, ancestors = os.geteuid(), {each: each.stat().st_mode for each in store.parents[:2]}
    try:
        for each in [*paths, *ancestors]:
            each.chmod(0o555)
        os.seteuid(user or 65534)
        with pytest.raises(PermissionError):
            (store / "probe").touch()
        same(ht.load(".", device="cpu", placement="disk")(torch.arange(8)), pattern(0, 8))
    finally:
        os.seteuid(user)
        for each, mode in (dict.fromkeys(paths, 0o755) | ancestors).items():
            each.chmod(mode)


def test_bad_arguments_are_named(tmp_path):
    patterned(torch.device("cpu")).save_checkpoint(path := tmp_path / "model")
    with pytest.raises(FileNotFoundError, match="modle"):
        ht.load(tmp_path / "modle")
    assert list(tmp_path.iterdir()) == [path]
    for arguments, kind, says in [
        ({"precision": "int2"}, NotImplementedError, "INT2"),
        ({"precision": "int7"}, ValueError, "`precision`.*'int8'"),
        ({"placement": "gpu"}, ValueError, "`placement`"),
        ({"features": "table0"}, ValueError, "`features`"),
        ({"features": [0]}, ValueError, "`features`"),
        ({"features": ["user"]}, ValueError, "user"),
        ({"cache_bytes": -1}, ValueError, "`cache_bytes`"),
        ({"output_dtype": torch.float64}, NotImplementedError, "`output_dtype`"),
    ]:
        with pytest.raises(kind, match=says):
            ht.load(path, **arguments)
    reader, ids = ht.load(path, device="cpu"), torch.arange(6)
    for request, kind, says in [
        ((ids.float(),), TypeError, "int32 or int64"),
        (([1, 2],), TypeError, "tensor"),
        ((ids, torch.tensor([0, 3])), ValueError, "offset"),
        ((ids, torch.tensor([0, 6]), torch.ones(5)), ValueError, "weights"),
        ((ids.view(2, 3), None, torch.ones(3, 2)), ValueError, "shape"),
        ((ids.view(1, 2, 3),), ValueError, "shape"),
    ]:
        with pytest.raises(kind, match=says):
            reader(*request)
    with pytest.raises(TypeError, match="call `load`"):
        copy.deepcopy(reader)
    with pytest.warns(RuntimeWarning, match="-3"):
        same(ht.load(path, bounds_check_mode=ht.BoundsCheckMode.WARNING)(torch.tensor([-3])), torch.zeros(1, 4))


@pytest.mark.parametrize("rows", [30, None])
def test_it_serves_the_tables_of_nn(device, tmp_path, rows):
    ids, path = torch.randint(30, (5, 3), device=device), tmp_path / "model"
    for table in ht.nn.Embedding(rows, 6, padding_idx=2, device=device), ht.nn.EmbeddingBag(rows, 6, device=device):
        optimizer = ht.optim.SGD(table.parameters(), 0.1)
        table(ids[1:]).sum().backward()
        optimizer.step()
        table.save_checkpoint(path)
        with torch.no_grad():
            same(ht.load(path, device=device)(ids), table.eval()(ids))
    for options in {"mode": "max"}, {"padding_idx": 2}:
        ht.nn.EmbeddingBag(rows, 6, device=device, **options).save_checkpoint(path)
        with pytest.raises(ValueError, match="padding, took a maximum.*`pooling_mode`"):
            ht.load(path, device=device)
        assert ht.load(path, device=device, pooling_mode=ht.PoolingMode.NONE)(ids).shape == (5, 3, 6)


def test_a_padding_key_reads_zeros_even_if_it_has_a_row(device, tmp_path):
    table = ht.nn.Embedding(None, 2, padding_idx=-5, device=device)
    table.set_weights(torch.ones(2, 2), [-5, 6])
    table.save_checkpoint(tmp_path / "model")
    reader = ht.load(tmp_path / "model", torch.float16, device=device)
    assert reader(torch.tensor([-5, 6], device=device)).tolist() == [[0, 0], [1, 1]]


@pytest.mark.skipif(os.name != "posix", reason="it needs signals and permissions")
def test_a_copy_on_disk_is_private_and_is_cleared_after_a_kill(tmp_path, monkeypatch):
    patterned(torch.device("cpu")).save_checkpoint(path := tmp_path / "model")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    killed = f"import os, hotrow.torch as ht; r = ht.load({str(path)!r}, device='cpu', placement='disk'); os.kill(os.getpid(), 9)"
    first = ht.load(path, device="cpu", placement="disk")
    [live] = tmp_path.glob("hotrow-*")
    assert subprocess.run([sys.executable, "-c", killed], check=False).returncode == -signal.SIGKILL
    [dead] = {*tmp_path.glob("hotrow-*")} - {live}
    second = ht.load(path, device="cpu", placement="disk")
    assert not dead.exists() and live.stat().st_mode & 0o777 == 0o700
    same(first(torch.arange(8)), pattern(0, 8))
    del first, second
    assert list(tmp_path.iterdir()) == [path]


def test_it_compiles_in_one_graph(device, trained, tmp_path):
    reader = ht.load(tmp_path / "model", device=device)
    compiled = torch.compile(lambda *request: reader(*request).relu(), fullgraph=True, backend="aot_eager")
    for samples in 3, 4, 5:
        request = moved(device, *random_batch([70, 50, 70], samples))
        same(compiled(*request), trained(*request).relu())


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("samples", [4, 3000])
def test_a_cuda_graph_captures_a_lookup(tmp_path, placement, samples):
    need("hip" if torch.version.hip else "cuda", "cuda")
    module = bags(torch.device("cuda"), SHAPES, initial_bound=1.0).requires_grad_(False)
    module.save_checkpoint(tmp_path / "model")
    reader = ht.load(tmp_path / "model", placement=placement, cache_bytes=2000)
    ids, offsets = moved("cuda", *random_batch([50, 50], samples))
    same(reader(ids.cpu(), offsets.cpu()), module(ids, offsets))
    graph = torch.cuda.CUDAGraph()
    if placement == "disk":
        with pytest.raises(NotImplementedError, match="disk"), torch.cuda.graph(graph):
            reader(ids + 0, offsets)
        return
    with torch.cuda.graph(graph):
        output = reader(ids, offsets) * 2
    for is_bad in False, True, False:
        ids.random_(50)
        ids[-1] = 70 if is_bad else 69
        graph.replay()
        if is_bad:
            assert output.isnan().all()
            with pytest.raises(ValueError, match="id 70 .*table1"):
                ht.synchronize()
        else:
            same(output, module(ids, offsets) * 2)
            close(reader(ids, offsets) * 2, output)
            ht.synchronize()
    with pytest.raises(ValueError, match="graph"):
        reader.refresh()
