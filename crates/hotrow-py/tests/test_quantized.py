"""`IntNBitTableBatchedEmbeddingBagsCodegen`, beside FBGEMM's."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hotrow.torch as ht
import pytest
import torch
from conftest import need
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as fbgemm
from support import close, moved, random_batch, same

Tables = ht.IntNBitTableBatchedEmbeddingBagsCodegen
SHAPES = [(30, 8, "INT8"), (20, 36, "INT4"), (25, 12, "FP16"), (9, 4, "FP32")]
FEATURES = [0, 1, 2, 3, 1]


def specs_of(library, location, shapes=SHAPES):
    return [("", rows, width, library.SparseType[kind], library.EmbeddingLocation[location]) for rows, width, kind in shapes]


def filled_in_fbgemm(**options):
    options = {"device": "cpu", "output_dtype": fbgemm.SparseType.FP32, "indices_dtype": torch.int64} | options
    module = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(specs_of(fbgemm, "HOST"), FEATURES, **options)
    module.fill_random_weights()
    for (codes, header), (rows, width, kind) in zip(module.split_embedding_weights(), SHAPES):
        if header is None:
            codes.copy_(torch.randn(rows, width, dtype=torch.half if kind == "FP16" else torch.float).view(torch.uint8))
        else:
            header.copy_((torch.randn(rows, 2) / 100).half().view(torch.uint8))
    return module


def request():
    ids, offsets = random_batch([SHAPES[table][0] for table in FEATURES], 7)
    return ids, offsets, torch.rand(len(ids))


def ours(device, location="DEVICE", **options):
    return Tables(specs_of(ht, location), FEATURES, device=device, output_dtype=ht.SparseType.FP32, **options)


@pytest.mark.parametrize("location", ["DEVICE", "MANAGED_CACHING", "MANAGED"])
def test_fbgemms_weights_load_as_they_are(device, location):
    theirs, (ids, offsets, weights) = filled_in_fbgemm(), request()
    module = ours(device, location, weight_lists=theirs.split_embedding_weights())
    close(module(*moved(device, ids, offsets)), theirs(ids, offsets))
    close(module(*moved(device, ids, offsets, weights)), theirs(ids, offsets, weights))
    # FBGEMM's own enums work too, and the default output is FBGEMM's.
    halves = Tables(specs_of(fbgemm, location), FEATURES, device=device, weight_lists=module.split_embedding_weights())
    same(halves(*moved(device, ids, offsets)), module(*moved(device, ids, offsets)).half())


@pytest.mark.parametrize("options", [{"row_alignment": 1}, {"row_alignment": 16}, {"row_alignment": 8, "reverse_qparam": True}])
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_views_have_fbgemms_layout_and_reach_the_tables(device, options, mode):
    theirs, module = filled_in_fbgemm(**options), ours(device, **options)
    split = [each.split_embedding_weights_with_scale_bias(mode) for each in (module, theirs)]
    for views, tensors in zip(*split, strict=True):
        for view, tensor in zip(views, tensors, strict=True):
            assert (view is None) == (tensor is None)
            if view is not None:
                view.copy_(tensor)
                same(view.clone(), tensor)
    reference, given = ours(device, weight_lists=theirs.split_embedding_weights()), moved(device, *request())
    same(module(*given), reference(*given))
    assert module(*given).count_nonzero() > 100


def test_pytorchs_packed_rows_load_with_the_scale_last():
    packed = torch.ops.quantized.embedding_bag_4bit_prepack(torch.randn(10, 16))
    module = Tables(specs_of(ht, "HOST", [(10, 16, "INT4")]), device="cpu", reverse_qparam=True, output_dtype=torch.float32)
    module.split_embedding_weights(split_scale_shifts=False)[0][0].copy_(packed)
    close(module(torch.arange(10)), torch.ops.quantized.embedding_bag_4bit_unpack(packed))


def test_bad_weights_change_nothing(device):
    lists = filled_in_fbgemm().split_embedding_weights()
    module, given = ours(device), moved(device, *request())
    infinite = torch.full((20, 2), torch.inf).half().view(torch.uint8)
    for second, kind, says in [
        ((lists[1][0], infinite), ValueError, "'table1' have a scale or bias that is not finite"),
        ((lists[1][0], None), ValueError, "scales and biases"),
        ((lists[1][0][1:], lists[1][1]), ValueError, r"shape \[19, 18\], and must have \[20, 18\]"),
        ((lists[1][0].float(), lists[1][1]), TypeError, "uint8"),
    ]:
        with pytest.raises(kind, match=says):
            module.assign_embedding_weights([lists[0], second, *lists[2:]])
    row = torch.ones(1, module.split_embedding_weights(False)[0][0].shape[1], dtype=torch.uint8)
    with pytest.raises(ValueError, match="30"):
        module.embedding_inplace_update([0, 0], [[1], [30]], [row, row])
    assert not module(*given).any() and not module.state_dict()["table0.weight"].any()
    module.embedding_inplace_update([0], [[1]], [row])
    assert module.state_dict()["table0.weight"].sum(1).tolist()[:3] == [0, 12, 0]


def test_a_lookup_sees_all_of_a_load_or_none(device):
    module, given = ours(device), moved(device, *request())
    versions = [filled_in_fbgemm().split_embedding_weights() for _ in range(2)]
    outputs = [module.assign_embedding_weights(version) or module(*given) for version in versions]
    with ThreadPoolExecutor(1) as pool:
        loads = pool.submit(lambda: [module.assign_embedding_weights(version) for version in versions * 30])
        while not loads.done():
            seen = module(*given)
            assert any(seen.equal(output) for output in outputs)
    loads.result()


@pytest.mark.parametrize("location", ["DEVICE", "MANAGED_CACHING"])
def test_a_load_waits_for_a_graphs_replay(location):
    need("hip" if torch.version.hip else "cuda", "cuda")
    old, new = (filled_in_fbgemm().split_embedding_weights() for _ in range(2))
    module, given = ours("cuda", location, weight_lists=old), moved("cuda", *request())
    before = module(*given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = module(*given)
    # The replay is still queued behind this when the load begins.
    torch.cuda._sleep(500_000_000)
    graph.replay()
    module.assign_embedding_weights(new)
    same(output, before)
    graph.replay()
    same(output, ours("cuda", weight_lists=new)(*given))


def test_it_keeps_its_weights_through_a_state_and_a_pickle(device):
    module, given = ours(device, "MANAGED_CACHING", reverse_qparam=True), moved(device, *request())
    module.assign_embedding_weights(filled_in_fbgemm().split_embedding_weights())
    before, loaded = module(*given), ours(device)
    module.fill_random_weights()
    assert not module(*given).equal(before)
    torch.save(torch.nn.Sequential(module), file := io.BytesIO())
    torch.nn.Sequential(loaded).load_state_dict(torch.nn.Sequential(module).state_dict())
    for other in loaded, copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0]:
        same(other(*given), module(*given))
    with pytest.raises(RuntimeError, match="table3.weight"):
        loaded.load_state_dict(dict(list(module.state_dict().items())[:3]), strict=False)


def test_a_stored_state_and_a_pickled_module_load():
    """A row is a float16 scale, a float16 bias and the codes, in every release."""
    module = Tables([("item", 1, 2, ht.SparseType.INT4, ht.EmbeddingLocation.HOST)], device="cpu", reverse_qparam=True)
    module.load_state_dict({"item.weight": torch.tensor([[0x00, 0x38, 0x00, 0xBC, 0x52]], dtype=torch.uint8)})
    unpickled = pickle.loads((Path(__file__).parent / "files/quantized-1.pickle").read_bytes())
    assert module(torch.tensor([0])).tolist() == unpickled(torch.tensor([0])).tolist() == [[0.0, 1.5]]


def test_what_is_not_supported_is_named():
    for options, says in [({"index_remapping": [torch.arange(3)]}, "index_remapping"), ({"scale_bias_size_in_bytes": 8}, "scale")]:
        with pytest.raises(NotImplementedError, match=says):
            ours("cpu", **options)
    with pytest.raises(NotImplementedError, match="INT2"):
        Tables(specs_of(ht, "HOST", [(4, 8, "INT2")]), device="cpu")
