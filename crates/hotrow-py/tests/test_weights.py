"""Reading and writing rows, directly and through the views of `split_embedding_weights`, as FBGEMM's users do."""

import copy
import pickle

import hotrow.torch as ht
import numpy as np
import pytest
import torch
from hotrow.torch import _live
from support import Location, bags, batch_of, pattern, patterned, same

CPU = torch.device("cpu")
W = pattern(0, 8)
WRITES = {
    "copy": lambda w: w.copy_(W * 3),
    "data": lambda w: w.data.copy_(W * 3),
    "detached": lambda w: w.detach().cpu().float().contiguous().zero_(),
    "row": lambda w: w.__setitem__(3, 7.0),
    "rows": lambda w: w.__setitem__(torch.tensor([1, 5]), 7.0),
    "mask": lambda w: w.__setitem__(w > 25, 0),
    "column": lambda w: w[2:7:2, 1].add_(1),
    "flat": lambda w: w.view(-1)[6:11].neg_(),
    "transposed": lambda w: w.t()[1].fill_(5),
    "chunks": lambda w: [chunk.mul_(number) for number, chunk in enumerate(w.chunk(3))],
    "iterated": lambda w: [row.sub_(1) for row in w],
    "row to row": lambda w: w[0].copy_(w[7]),
    "overlapping rows": lambda w: torch._foreach_add_([w[:, 0], w[:, 1]], 1),
    "out": lambda w: torch.add(W, 1, out=w),
    "chained": lambda w: w.mul_(2).add_(1),
    "augmented": lambda w: w.__iadd__(1).__imul__(2),
    "initialized": lambda w: torch.nn.init.xavier_uniform_(w),
    "parameter": lambda w: torch.nn.init.normal_(torch.nn.Parameter(w)),
    "indexed": lambda w: w.index_copy_(0, torch.tensor([6]), W[:1]),
    "indexed columns": lambda w: w[1::2, 1:].__setitem__((torch.tensor([[2], [-4]]), torch.tensor([0, 2])), 7.0),
    "masked rows": lambda w: w.__setitem__(W[:, 0] > 25, W[0]),
    "accumulated": lambda w: w.index_put_((torch.tensor([2, 2, 0]),), W[:3], accumulate=True),
    "no indices": lambda w: w.add_(1).index_fill_(0, torch.tensor([], dtype=torch.int64), 1),
    "nothing": lambda w: w[8:].zero_(),
    "shallow copy": lambda w: copy.copy(w).zero_(),
    "applied": lambda w: w.apply_(abs),
    "shared": lambda w: w.share_memory_(),
    "storage": lambda w: w.untyped_storage().fill_(0),
    "unsafe chunk": lambda w: w.unsafe_chunk(2)[1].zero_(),
    "numpy": lambda w: w.numpy().fill(0),
    "assigned": lambda w: setattr(w, "data", W * 3),
    "set": lambda w: w.set_(W * 3),
    "resized": lambda w: w.resize_(2, 2).zero_(),
    "bits": lambda w: w.view(torch.int32).zero_(),
    "exported": lambda w: torch.from_dlpack(w).zero_(),
}
REFUSED = {"applied", "shared", "storage", "unsafe chunk", "numpy", "assigned", "set", "resized", "bits", "exported"}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("is_inference", [False, True])
def test_a_write_takes_effect_or_raises(name, is_inference):
    module, expected = patterned(CPU), W.clone()
    module(*batch_of(CPU, [0, 3]))
    with torch.inference_mode(is_inference):
        if name in REFUSED:
            with pytest.raises((NotImplementedError, ValueError, BufferError), match="rows|read-only"):
                WRITES[name](module.split_embedding_weights()[0])
        else:
            for target in module.split_embedding_weights()[0], expected:
                torch.manual_seed(3)
                WRITES[name](target)
            assert name == "nothing" or not expected.equal(W)
    same(module(torch.arange(8), torch.arange(9)), expected)


@pytest.mark.parametrize("location", [Location.DEVICE, Location.MANAGED_CACHING])
def test_views_are_live_on_every_backend(device, location):
    module = patterned(device, [(8, 4), (3, 2)], location, optimizer=ht.EmbOptimType.EXACT_ROWWISE_ADAGRAD, eps=1.0)
    [weights, _], [[sums], _] = module.split_embedding_weights(), module.split_optimizer_states()
    module.prefetch(*(batch := batch_of(device, [1], [])))
    weights[1], sums[1] = 5, 8
    output = module(*batch)
    output.sum().backward()
    assert output.tolist() == [[5, 5, 5, 5, 0, 0]]
    assert (weights[1].tolist(), sums[:3].tolist()) == ([4.75] * 4, [0, 9, 0])


def test_copies_of_a_view_are_plain_tensors():
    weights = patterned(CPU).split_embedding_weights()[0]
    for copied in (
        weights.clone(),
        copy.deepcopy(weights),
        pickle.loads(pickle.dumps(weights)),
        torch.tensor(weights.numpy()),
    ):
        assert type(copied) is torch.Tensor
        same(copied, W)
    torch.testing.assert_close(weights, W)
    same(patterned(CPU).get_weights(0), weights.t().reshape(-1).view(4, 8).t())
    other = bags(CPU, [(8, 4)])
    other.set_weights(0, weights)
    same(other.get_weights(0), W)


def test_a_slice_of_a_view_can_be_an_input():
    [weights], other = patterned(CPU).split_embedding_weights(), bags(CPU, [(4, 4)])
    other.set_weights(0, weights[4:])
    same(other(*batch_of(CPU, [0], [1], [2], [3]), weights[1]), W[4:] * W[1][:, None])
    other.load_state_dict({"table0.weight": weights[2:6]}, strict=False)
    same(other.get_weights(0), W[2:6])
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(weights[4:])


def test_a_write_stores_only_the_rows_that_it_changed(tmp_path):
    module = bags(CPU, [(1000, 4)], storage_dir=tmp_path)
    module.split_embedding_weights()[0][2:][torch.tensor([5, 900])] = -0.0
    assert module.state_dict()["table0.ids"].tolist() == [7, 902]


def test_a_collective_cannot_write_a_view_unseen(tmp_path):
    weights = patterned(CPU).split_embedding_weights()[0]
    torch.distributed.init_process_group("gloo", (tmp_path / "group").as_uri(), rank=0, world_size=1)
    try:
        with pytest.raises(NotImplementedError, match="set_weights"):
            torch.distributed.broadcast(weights, 0)
    finally:
        torch.distributed.destroy_process_group()


def test_a_few_rows_of_a_vast_table_cost_only_themselves(device, tmp_path):
    module, ids = bags(device, [(2**40, 4)], storage_dir=tmp_path, cache_bytes=1024), torch.tensor([2**40 - 1, 5])
    module.set_weights(0, W[:2], ids)
    module.split_embedding_weights()[0][2**39] = 3
    same(module.get_weights(0, ids), W[:2])
    assert module(*batch_of(device, [2**39, 2**40 - 1, 6])).tolist() == [[3, 4, 5, 6]]


def test_a_view_of_a_vast_table_reads_only_the_rows_that_it_names(device, tmp_path):
    module = bags(device, [(2**40, 4)], storage_dir=tmp_path, cache_bytes=1024)
    [view], ids, rows = module.split_embedding_weights(), torch.tensor([2**40 - 1, 5]), W[:2].clone()
    view[ids] = rows
    view[torch.tensor([-1, -1]), 2] += 1
    view[1:].index_add_(0, ids - 1, rows)
    view[0] = view[-1]
    view[:: 2**39, :2] -= 1
    same(view[ids], torch.tensor([[0.0, 2, 5, 6], [20, 22, 24, 26]]))
    same(view.index_select(0, torch.tensor([0, 2**39])), torch.tensor([[-1.0, 1, 5, 6], [-1, -1, 0, 0]]))
    same(torch.nn.functional.embedding(ids[None], view), view[ids][None])
    assert module.state_dict()["table0.ids"].tolist() == [0, 5, 2**39, 2**40 - 1]
    assert not view.is_pinned() and view.new_zeros(2).tolist() == [0, 0] and view.untyped_storage().size() == 2**44
    for index in torch.tensor([2**40]), torch.tensor([-(2**40) - 1]):
        with pytest.raises(IndexError, match="out of bounds"):
            view[index] = 1


def test_a_large_copy_goes_in_pieces_and_a_bad_one_changes_nothing(monkeypatch):
    monkeypatch.setattr(_live, "PIECE_WEIGHTS", 12)
    [view], [other] = (patterned(CPU).split_embedding_weights() for _ in range(2))
    with pytest.raises(ValueError, match="not finite"):
        view.copy_(70 / (W - 70))
    same(view.clone(), W)
    view.copy_(other.neg_())
    view[:, 1:].copy_(W[0, 1:])
    same(view.clone(), torch.cat([-W[:, :1], W[:1, 1:].expand(8, 3)], 1))


def test_a_tensor_that_takes_a_view_as_its_data_raises():
    parameter = torch.nn.Parameter(torch.zeros(8, 4))
    with pytest.raises(RuntimeError, match="get_weights"):
        parameter.data = patterned(CPU).split_embedding_weights()[0]
        parameter.sum()


def test_a_table_of_several_pieces_is_read_whole():
    module, weights = bags(CPU, [(70_001, 128)]), torch.randn(70_001, 128)
    module.set_weights(0, weights)
    same(module.get_weights(0), weights)
    same(module.get_weights(0, torch.arange(70_001).flip(0)), weights.flip(0))


@pytest.mark.parametrize(
    "ids", [[1, 2], (2, 1), [], range(1, 3), range(7, 0, -3), np.array([1, 2], np.uint64)[::-1], [torch.tensor(3)]], ids=str
)
def test_ids_are_any_sequence(ids):
    module, rows = patterned(CPU), [int(id) for id in ids]
    same(module.get_weights(0, ids), W[rows])
    module.set_weights(0, -W[rows], ids)
    same(module.get_weights(0)[rows], -W[rows])


def test_bad_rows_change_nothing(device):
    module = patterned(device, weights_precision=ht.SparseType.FP16)
    for arguments, kind, message in [
        ((1, W), ValueError, "no table 1"),
        ((0, W.t()), ValueError, r"shape \[4, 8\]"),
        ((0, W * 1000), ValueError, "row 7 .* out of the range"),
        ((0, W[:2], torch.tensor([0, 8])), ValueError, "id 8 at position 1"),
        ((0, W[:2], torch.tensor([1, -1])), ValueError, "id -1 at position 1"),
        ((0, W[:1], torch.tensor([1.0])), TypeError, "`ids`"),
        ((0, W[:1], [1.0]), TypeError, "`ids`"),
        ((0, W[:2], [True, False]), TypeError, "mask"),
        ((0, W[:1], [2**64]), ValueError, f"id {2**64} at position 0"),
        ((0, W[:2], range(-1, 1)), ValueError, "id -1 at position 0"),
        ((0, W * torch.nan), ValueError, "not finite"),
    ]:
        with pytest.raises(kind, match=message):
            module.set_weights(*arguments)
    same(module.get_weights(0), W.half())
