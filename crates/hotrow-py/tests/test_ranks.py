"""Two ranks on the CPU. They are started once, and each runs every function in CHECKS."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import run_on_ranks
from support import bags, batch_of, row_7, same, step
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

CPU = torch.device("cpu")


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.bags, self.bias = bags(CPU, [(8, 4)], learning_rate=1, **options), torch.nn.Parameter(torch.zeros(1))

    def forward(self):
        return (self.bags(*batch_of(CPU, [7])) + self.bias).sum()


def replicas_are_refused(rank, folder):
    model = Model()
    with pytest.raises(RuntimeError, match=r"DistributedDataParallel.*'bags\.placeholder_autograd_tensor'"):
        DistributedDataParallel(model)().backward()
    assert row_7(model.bags) == [0]


class Checkpointed(Model):
    def forward(self):
        return checkpoint(lambda bias: Model.forward(self), self.bias, use_reentrant=True)


def checkpointed_and_fully_sharded_replicas_are_refused(rank, folder):
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        DistributedDataParallel(Checkpointed())().backward()
    mesh, model = init_device_mesh("cpu", (2,)), Model()
    with pytest.raises(RuntimeError, match="FSDP"):
        fully_shard(Model(), mesh=mesh)().backward()
    fully_shard(model, mesh=mesh, ignored_params={*model.bags.parameters()})().backward()
    assert row_7(model.bags) == [-1]


def a_group_of_one_trains(rank, folder):
    model, groups = Model(), [dist.new_group([each]) for each in range(2)]
    DistributedDataParallel(model, process_group=groups[rank])().backward()
    assert row_7(model.bags) == [-1]


def frozen_replicas_work_and_are_saved_once(rank, folder):
    model = Model()
    model.bags.requires_grad_(False)
    DistributedDataParallel(model)().backward()
    assert (model.bias.grad.item(), row_7(model.bags)) == (4, [0])
    dcp.save(model.state_dict(), checkpoint_id=folder / "frozen")
    assert b"hotrow" not in (folder / "frozen/.metadata").read_bytes().replace(bytes(folder), b"")


def ignored_tables_train_and_resume(rank, folder):
    def wrapped():
        model = Model(table_names=[f"shard{rank}"])
        model._ddp_params_and_buffers_to_ignore = ["bags.placeholder_autograd_tensor"]
        return DistributedDataParallel(model)

    source, resumed = wrapped(), wrapped()
    for _ in range(2):
        (source() * (rank + 1)).backward()
    set_model_state_dict(resumed, get_model_state_dict(source))
    assert row_7(resumed.module.bags) == [-2 * (rank + 1)]


def shard(folder, ranks, **options):
    names = [f"shard{rank}" for rank in ranks]
    return bags(CPU, [(100, 4)] * len(names), table_names=names, storage_dir=folder, initial_bound=1, **options)


def trained_shard(folder, rank):
    """The ranks differ in their seeds, steps and rates."""
    module = shard(folder, [rank], seed=rank + 10)
    module.set_learning_rate(rank + 1)
    for _ in range(rank + 1):
        step(module, CPU)
    return module


def different_tables_keep_their_own_scalars(rank, folder):
    source, module = trained_shard(folder / f"source{rank}", rank), shard(folder / f"resumed{rank}", [1 - rank])
    dcp.save(source.state_dict(), checkpoint_id=folder / "shards")
    dcp.load(state := module.state_dict(), checkpoint_id=folder / "shards")
    expected = trained_shard(folder / f"expected{rank}", 1 - rank)
    same(state, expected.state_dict())
    same(module.state_dict(), state)
    same(module.get_weights(0), expected.get_weights(0))


def different_tables_of_one_name_are_refused(rank, folder):
    module = bags(CPU, [(8, 4)])
    step(module, CPU, rank)
    for save in dcp.save, lambda *given, **named: dcp.async_save(*given, **named).result():
        with pytest.raises(dcp.CheckpointException, match="`table0.weight`.*`table_names`"):
            save(module.state_dict(), checkpoint_id=folder / "clash")


CHECKS = [
    replicas_are_refused,
    checkpointed_and_fully_sharded_replicas_are_refused,
    a_group_of_one_trains,
    frozen_replicas_work_and_are_saved_once,
    ignored_tables_train_and_resume,
    different_tables_keep_their_own_scalars,
    different_tables_of_one_name_are_refused,
]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_two_ranks_and_then_one_process(tmp_path):
    run_on_ranks(CHECKS, tmp_path)
    dcp_to_torch_save(tmp_path / "shards", tmp_path / "whole.pt")
    for rank in range(2):
        module, expected = shard(tmp_path / f"alone{rank}", [rank]), trained_shard(tmp_path / f"again{rank}", rank)
        module.load_state_dict(torch.load(tmp_path / "whole.pt"), strict=False)
        same(module.state_dict(), expected.state_dict())
    both = shard(tmp_path / "both", [0, 1])
    with pytest.raises(dcp.CheckpointException, match="1.0 for table 'shard0' and 2.0 for table 'shard1'"):
        dcp.load(both.state_dict(), checkpoint_id=tmp_path / "shards")
