"""Tables with an optimizer under DistributedDataParallel. Two ranks are started once, and each runs all of CHECKS."""

import hotrow.torch as ht
import loops
import pytest
import torch
import torch.distributed as dist
from ranks import run_on_ranks
from support import bags, batch_of, close, same
from torch.nn.parallel import DistributedDataParallel

CPU = torch.device("cpu")


def assert_equal_on_both(value):
    both = [None, None]
    dist.all_gather_object(both, value)
    same(*both)


def loops_agree_with_pytorchs(rank, folder):
    for seed in range(12):
        # The ranks need not have the same placement.
        placement = "disk" if seed % 3 == 2 else loops.PLACEMENTS[(seed + rank) % 2]
        assert_equal_on_both(loops.check_loop(seed, CPU, placement, folder / f"{seed}-{rank}", rank))


def each_rank_trains_its_own_id(rank, folder):
    for wraps_first in False, True:
        module = bags(CPU, [(2, 1)])
        module.set_weights(0, torch.full((2, 1), float(rank)))
        wrapped = DistributedDataParallel(module) if wraps_first else None
        optimizer = ht.optim.SGD(module, lr=0.1)
        wrapped = wrapped or DistributedDataParallel(module)
        for _ in range(3):
            wrapped(*batch_of(CPU, [rank])).sum().backward()
            optimizer.step()
        close(module.get_weights(0), torch.full((2, 1), -0.15))


class Sometimes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.bias = ht.nn.Embedding(100, 4, dtype=torch.bfloat16), torch.nn.Parameter(torch.zeros(1))

    def forward(self, ids):
        return self.bias.sum() + (self.table(ids).float().square().sum() if len(ids) else 0)


def new_tables_start_equal_and_a_rank_may_have_no_batch(rank, folder):
    torch.manual_seed(rank)
    model = Sometimes()
    wrapped, optimizer = DistributedDataParallel(model, find_unused_parameters=True), ht.optim.Adam(model, lr=0.01)
    before = model.state_dict()
    for counts in (0, 5), (0, 0), (3, 9):
        wrapped(torch.randint(100, (counts[rank],))).backward()
        ht.optim.clip_grad_norm_(wrapped, 1)
        optimizer.step()
    assert_equal_on_both([model.state_dict(), optimizer.state_dict()])
    assert optimizer.state_dict()["state"][0]["step"] == 2 and not model.table.weight.equal(before["table.weight"])


def a_gradient_that_is_not_finite_raises_on_every_rank(rank, folder):
    table = ht.nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False)
    wrapped, optimizer = DistributedDataParallel(table), ht.optim.SGD(table, lr=1)
    wrapped(torch.tensor([rank])).backward(torch.tensor([[1.0 if rank else torch.nan]]))
    with pytest.raises(ValueError, match="not finite"):
        optimizer.step()
    optimizer.step()
    assert table.weight.tolist() == [[0], [-0.5]]


def tables_of_different_shapes_are_refused(rank, folder):
    with pytest.raises(ValueError, match="different shapes"):
        DistributedDataParallel(ht.nn.Embedding(4 + rank, 2))


def a_new_first_rank_does_not_replace_a_trained_store(rank, folder):
    store = folder / f"trained-{rank}"
    if rank:
        ht.nn.Embedding.from_pretrained(torch.ones(2, 1), storage_dir=store).close()
    with ht.nn.Embedding(2, 1, storage_dir=store) as table:
        with pytest.raises(ValueError, match="would replace the store of rank 1"):
            DistributedDataParallel(table)
        assert (table.weight.tolist() == [[1], [1]]) == bool(rank)


def keyed_tables_start_equal_and_stay_so(rank, folder):
    table = ht.nn.Embedding(None, 2, admit_after=2, expire_after=2, seed=rank)
    table.set_weights(torch.ones(1, 2), [rank - 9])
    wrapped, optimizer = DistributedDataParallel(table), ht.optim.Adagrad(table, lr=0.1)
    assert table.keys().tolist() == [-9]
    for _ in range(3):
        wrapped(torch.tensor([2**63 - 1, -rank, 5 * rank + 1, 5 * rank + 1])).sum().backward()
        optimizer.step()
    assert table.keys().tolist() == [-1, 0, 1, 6, 2**63 - 1]
    assert_equal_on_both([table.state_dict(), optimizer.state_dict()])


CHECKS = [
    keyed_tables_start_equal_and_stay_so,
    a_new_first_rank_does_not_replace_a_trained_store,
    loops_agree_with_pytorchs,
    each_rank_trains_its_own_id,
    new_tables_start_equal_and_a_rank_may_have_no_batch,
    a_gradient_that_is_not_finite_raises_on_every_rank,
    tables_of_different_shapes_are_refused,
]


def test_two_replicas(tmp_path):
    run_on_ranks(CHECKS, tmp_path)
