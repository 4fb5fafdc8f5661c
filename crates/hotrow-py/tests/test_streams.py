"""GPU tensors, through PyTorch's own streams and allocator."""

import copy

import hotrow.torch as ht
import pytest
import torch
from conftest import need
from hotrow.torch._devices import open_device
from support import batch_of, pattern, patterned, same
from test_binning import GENERIC, arguments, assert_as_fbgemm, ours

# Cycles for `torch.cuda._sleep`: about a tenth of a second.
CYCLES = 200_000_000


@pytest.fixture
def gpu():
    need("hip" if torch.version.hip else "cuda", "cuda")
    return torch.device("cuda")


def test_calls_follow_the_current_stream_without_waiting_or_copying(gpu):
    module, side = patterned(gpu), torch.cuda.Stream()
    given = arguments(GENERIC)
    held = {name: value.to(gpu) if torch.is_tensor(value) else value for name, value in given.items()}
    ids, offsets = batch_of(gpu, [0])
    for step in range(4):
        torch.cuda.synchronize()
        before = open_device(gpu).counters()
        with torch.cuda.stream(side):
            torch.cuda._sleep(CYCLES)
            ids.fill_(step)
            output = module(ids, offsets)
            output.sum().backward()
            [picked], calibrated = (
                torch.ops.hotrow.group_index_select_dim0([output.detach()], [ids * 0]),
                ours(GENERIC, gpu, held),
            )
        is_queued, after = not side.query(), open_device(gpu).counters()
        side.synchronize()
        same(picked, pattern(0, 8)[[step]])
    assert is_queued
    assert [now - then for now, then in zip(after, before)] == [0, 0, 0, 0]
    assert_as_fbgemm(GENERIC, given, calibrated)


@pytest.mark.parametrize("placement", ["device", "host"])
@pytest.mark.parametrize("kind", [ht.optim.RowwiseAdagrad, ht.optim.Adam])
@pytest.mark.parametrize("rows", [10_000, None])
def test_a_whole_step_of_an_optimizer_does_not_wait(gpu, placement, kind, rows):
    room = {"expected_keys": None if rows else 10_000}
    table, scaler = ht.nn.Embedding(rows, 8, device=gpu, placement=placement, **room), torch.amp.GradScaler()
    optimizer, batches = kind(table, lr=0.1), torch.randint(10_000, (8, 3, 64), device=gpu)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    initial = copy.deepcopy(table)(torch.arange(10_000, device=gpu)).detach().cpu()
    for micro_batches in batches:
        rows = table.get_weights(micro_batches.flatten())
        # A new key reads zeros there.
        rows = rows.where(rows.any(1, keepdim=True), initial[micro_batches.flatten().cpu()])
        before = open_device(gpu).counters()
        torch.cuda._sleep(CYCLES)
        (slept := torch.cuda.Event()).record()
        optimizer.zero_grad()
        for ids in micro_batches:
            scaler.scale(table(ids).sum()).backward()
        scaler.unscale_(optimizer)
        ht.optim.clip_grad_norm_(table, 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        is_queued, after = not slept.query(), open_device(gpu).counters()
        assert (table.get_weights(micro_batches.flatten()) < rows).all()
    waits, allocations, uploaded, downloaded = (now - then for now, then in zip(after, before))
    # The upload is the new learning rate.
    assert is_queued and (waits, allocations, downloaded) == (0, 0, 0) and uploaded <= 32


@pytest.mark.parametrize("layout", [torch.detach, torch.t])
def test_a_freed_input_lasts_until_its_kernel_has_run(gpu, layout):
    side, ids = torch.cuda.Stream(), torch.arange(256, device=gpu)
    for _ in range(3):
        rows = torch.ones(256, 256, device=gpu)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(CYCLES)
            [picked] = torch.ops.hotrow.group_index_select_dim0([layout(rows)], [ids])
        del rows
        torch.zeros(256, 256, device=gpu)
        side.synchronize()
        assert picked.min() == 1


def test_tensors_on_two_devices_or_for_another_backend_are_refused(gpu):
    ids, offsets = batch_of(gpu, [0])
    with pytest.raises(ValueError, match="`offsets` is not on the same device"):
        patterned(gpu)(ids, offsets.cpu())
    with pytest.raises(ValueError, match="the cpu backend cannot use"):
        patterned(gpu, backend="cpu")(ids, offsets)


def test_a_graph_capture_is_refused_and_loses_nothing(gpu):
    module, batch = patterned(gpu), batch_of(gpu, [0])
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(NotImplementedError, match="CUDA graph"):
        module(batch[0] + 1, batch[1])
    same(module.get_weights(0), pattern(0, 8))
