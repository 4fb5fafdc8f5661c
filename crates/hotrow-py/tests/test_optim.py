"""The optimizers of `hotrow.torch.optim`."""

import contextlib
import copy
import gc
import inspect
import math
import resource
import signal

import hotrow.torch as ht
import loops
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hotrow.torch._batch import Batch
from hotrow.torch._pending import _accumulate_all
from hotrow.torch._replicas import Contribution
from support import bags, batch_of, close, pattern, patterned, raises_by_the_next_wait, row_7, same, step

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


def table_of_zeros(device, **options):
    return ht.nn.Embedding.from_pretrained(torch.zeros(8, 4, device=device), freeze=False, **options)


def backward(table, device, gradient=1.0, ids=(7,)):
    (table(torch.tensor(ids, device=device)) * gradient).sum().backward()


def weight_7(table):
    return table.get_weights([7])[0, 0].item()


@pytest.mark.parametrize("seed", range(12))
def test_loops_agree_with_pytorchs_and_have_the_same_bits_in_any_placement(device, seed, tmp_path):
    resident, cached, on_disk = (loops.check_loop(seed, device, each, tmp_path) for each in loops.PLACEMENTS)
    same(cached, resident)
    same(on_disk, resident)


@pytest.mark.parametrize(("theirs", "ours"), [each[:2] for each in loops.OPTIMIZERS if each[0] is not loops.RowwiseAdagrad])
def test_the_defaults_are_pytorchs_and_states_load_both_ways(device, theirs, ours):
    expected, found = (
        [(each.name, each.default) for each in inspect.signature(kind).parameters.values()] for kind in (theirs, ours)
    )
    assert found[: len(expected)] == expected
    reference = torch.nn.Embedding(8, 4, sparse=True, device=device)
    table = ht.nn.Embedding(8, 4, device=device)
    pairs = [(reference, theirs(reference.parameters(), lr=0.1, maximize=True)), (table, ours(table))]
    for (source, its_optimizer), (target, optimizer) in pairs, pairs, pairs[::-1]:
        target.load_state_dict(source.state_dict())
        optimizer.load_state_dict(copy.deepcopy(its_optimizer.state_dict()))
        gradient = torch.randn(3, 4, device=device)
        for module, each in pairs:
            each.zero_grad()
            backward(module, device, gradient, (1, 7, 1))
            each.step()
        close(table.weight.detach().clone(), reference.weight.detach())


def test_a_scaled_step_under_float16_is_the_true_one(device):
    module, scaler = bags(device, [(8, 4)]), torch.amp.GradScaler(device.type, init_scale=1024)
    optimizer = ht.optim.SGD(module, lr=0.1)
    with torch.autocast(device.type, torch.float16):
        loss = step(module, device, 0.5, backward=False)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert row_7(module) == [pytest.approx(-0.05)]


def test_micro_batches_make_one_adagrad_step(device):
    module = bags(device, [(8, 4), (8, 2)])
    optimizer = ht.optim.Adagrad(module, lr=0.1)
    for _ in range(4):
        step(module, device, 0.25)
    assert row_7(module) == [0, 0]
    optimizer.step()
    assert row_7(module) == [pytest.approx(-0.1)] * 2
    assert (module.optimizer, module.get_optimizer_state()[1]["sum"][7, 0].item()) == (ht.OptimType.EXACT_ADAGRAD, 1)


def test_two_weighted_lookups_see_the_same_rows(device):
    module, weights = bags(device, [(8, 4)]), torch.ones(2, 1, device=device, requires_grad=True)
    module.set_weights(0, torch.ones(8, 4))
    optimizer = ht.optim.SGD(module, lr=0.1)
    sum(module(*batch_of(device, [7]), each).sum() for each in weights).backward()
    optimizer.step()
    assert (weights.grad.flatten().tolist(), row_7(module)) == ([4, 4], [pytest.approx(0.8)])


def test_a_module_keeps_its_rows_its_prefetch_and_its_numeric_scale(device):
    module, batch = patterned(device, loss_scale=4), batch_of(device, [1], [2, 3])
    module.prefetch(*batch)
    optimizer = ht.optim.RowwiseAdagrad(module, lr=1)
    for _ in range(2):
        module.prefetch(*batch)
        (module(*batch).sum() * 4).backward()
    assert ht.optim.clip_grad_norm_(module, 100).item() == pytest.approx(math.sqrt(3 * 4 * 4))
    optimizer.step()
    close(module.get_weights(0, range(5)), pattern(0, 5) - torch.tensor([0, 1, 1, 1, 0])[:, None])


def test_a_backward_pass_with_no_optimizer_raises_and_keeps_nothing(device):
    table = table_of_zeros(device)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="has no optimizer"):
            backward(table, device)
        ht.optim.SGD(table)
        gc.collect()
    optimizer = ht.optim.SGD(table, lr=1)
    optimizer.step()
    assert (weight_7(table), optimizer.state_dict()["state"][0]["step"]) == (0, 0)


def test_either_zero_grad_drops_the_gradient_and_a_dense_optimizers_does_not(device):
    model = torch.nn.Sequential(table_of_zeros(device))
    optimizer, dense = ht.optim.SGD(model, lr=1), torch.optim.Adam(model.parameters())
    for zero_grad in optimizer.zero_grad, model.zero_grad, dense.zero_grad:
        backward(model, device)
        zero_grad()
        dense.step()
        optimizer.step()
    assert weight_7(model[0]) == -1


def test_a_gradient_can_be_scaled_in_place_and_a_buffer_refilled(device):
    table, ids, gradient = table_of_zeros(device), torch.tensor([7], device=device), torch.ones(1, 4, device=device)
    optimizer = ht.optim.SGD(table, lr=1)
    table(ids).backward(gradient)
    optimizer.param_groups[0]["params"][0].grad /= 4
    table(ids.fill_(6)).backward(gradient.fill_(2))
    gradient.fill_(100)
    optimizer.step(lambda: backward(table, device))
    assert table.get_weights([6, 7])[:, 0].tolist() == [-2, -1.25]


def test_a_bad_batch_raises_and_the_others_train(device):
    table = table_of_zeros(device)
    optimizer = ht.optim.SGD(table, lr=1)
    backward(table, device)
    for gradient, ids, message in (math.nan, (7,), "not finite"), (1, (7, 8), "id 8"):
        with raises_by_the_next_wait(message):
            backward(table, device, gradient, ids)
    assert ht.optim.clip_grad_norm_(table.parameters(), 10) == 2
    optimizer.step()
    assert weight_7(table) == -1


def test_an_overflow_in_one_table_skips_all_of_the_optimizers(device):
    tables = [table_of_zeros(device) for _ in range(3)]
    optimizer, scaler = ht.optim.Adam(tables), torch.amp.GradScaler(device.type)
    ids = torch.tensor([7], device=device)
    scaler.scale(tables[0](ids).sum() + 1e38 * tables[1](ids).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert ([*map(weight_7, tables)], scaler.get_scale()) == ([0, 0, 0], 2**15)
    assert [each["step"] for each in optimizer.state_dict()["state"].values()] == [0, 0, 0]


def test_a_schedule_of_betas_is_followed(device):
    reference = torch.nn.Embedding(8, 4, sparse=True, device=device)
    table = ht.convert(copy.deepcopy(reference), 0)
    for module, optimizer in (reference, torch.optim.SparseAdam(reference.parameters())), (table, ht.optim.Adam(table)):
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=6)
        for gradient in 1, -3, 1e-8, 2, 0.5:
            optimizer.zero_grad()
            backward(module, device, gradient, (7, 2) if gradient == 1e-8 else (7,))
            optimizer.step()
            schedule.step()
    close(table.state_dict(), reference.state_dict())


def test_a_new_optimizer_starts_afresh_and_the_old_one_stops(device):
    table = table_of_zeros(device)
    optimizers = []
    for kind in ht.optim.Adagrad, ht.optim.Adagrad, ht.optim.Adam, ht.optim.SGD:
        optimizers.append(kind(table, lr=1))
        backward(table, device)
        optimizers[-1].step()
    assert weight_7(table) == pytest.approx(-4)
    with pytest.raises(RuntimeError, match="later optimizer"):
        optimizers[0].step()


def test_a_store_resumes_with_its_state_and_refuses_to_lose_it(device, tmp_path):
    def opened():
        return ht.nn.Embedding(1 << 40, 4, padding_idx=0, device=device, storage_dir=tmp_path)

    with opened() as table:
        table.set_weights(torch.zeros(1, 4), [7])
        unwritten = table.get_weights([0, 1 << 39])
    for expected in -1, -1 - 0.5**0.5:
        with opened() as table:
            same(table.get_weights([0, 1 << 39]), unwritten)
            optimizer = ht.optim.Adagrad(table, lr=1)
            backward(table, device)
            optimizer.step()
            assert weight_7(table) == pytest.approx(expected)
    with opened() as table, pytest.raises(ValueError, match="another optimizer, EXACT_ADAGRAD"):
        ht.optim.Adam(table)
    assert not unwritten[0].any() and unwritten[1].all()


def test_a_bad_state_changes_nothing(device):
    table = table_of_zeros(device)
    optimizer = ht.optim.Adam(table, lr=0.5)
    backward(table, device)
    optimizer.step()
    before = optimizer.state_dict()
    for change, message in [
        ({"exp_avg_sq": torch.ones(8, 3)}, "needs a tensor `exp_avg_sq` of shape"),
        ({"exp_avg_sq": -torch.ones(8, 4)}, "from -1.0 to -1.0"),
        ({"exp_avg_sq": torch.full((8, 4), math.nan)}, "from nan"),
        ({"step": -1}, "`step` is -1"),
    ]:
        state = {"state": {0: before["state"][0] | {"exp_avg": torch.ones(8, 4)} | change}}
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state | {"param_groups": [before["param_groups"][0] | {"lr": 9}]})
    same(optimizer.state_dict(), before)


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        (ht.optim.SGD, {"momentum": 0.9}, NotImplementedError, "`momentum`"),
        (ht.optim.Adagrad, {"lr_decay": 0.1}, NotImplementedError, "`lr_decay`"),
        (ht.optim.Adagrad, {"initial_accumulator_value": 0.1}, NotImplementedError, "`initial_accumulator_value`"),
        (ht.optim.Adam, {"weight_decay": 0.1}, NotImplementedError, "`weight_decay`"),
        (ht.optim.RowwiseAdagrad, {"weight_decay": 0.1}, NotImplementedError, "`padding_idx`"),
        (ht.optim.Adam, {"betas": (0.9, 1)}, ValueError, "`beta2` is 1"),
        (ht.optim.SGD, {"lr": -1}, ValueError, "learning rate"),
    ],
)
def test_what_is_lacking_or_wrong_is_refused_by_name(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind(ht.nn.Embedding(8, 4, padding_idx=0), **options)


def test_parameters_that_would_be_left_out_in_silence_are_refused():
    model = torch.nn.Sequential(ht.nn.Embedding(8, 4), torch.nn.Linear(4, 1))
    with pytest.raises(TypeError, match="no dense parameters"):
        ht.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="none of hotrow's tables"):
        ht.optim.SGD(model[1])
    with pytest.raises(ValueError, match="more than one parameter group"):
        ht.optim.SGD([{"params": model}, {"params": model[0].weight}])
    optimizer = ht.optim.SGD(model)
    backward(model, "cpu")
    for parameters in model.parameters(), optimizer.param_groups[0]["params"]:
        with pytest.raises(RuntimeError, match=r"use `hotrow\.torch\.optim\.clip_grad_norm_`"):
            torch.nn.utils.clip_grad_norm_(parameters, 1)
    with pytest.raises(RuntimeError, match="would leave out"):
        torch.nn.utils.clip_grad_value_(model.parameters(), 1)
    with pytest.raises(RuntimeError, match="would leave out"):
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1, torch.tensor(2.0))
    with pytest.raises(NotImplementedError, match="`norm_type`"):
        ht.optim.clip_grad_norm_(model, 1, math.inf)
    with pytest.raises(RuntimeError, match="update in the backward pass"):
        ht.optim.clip_grad_norm_(bags(torch.device("cpu"), [(8, 4)]), 1)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_keeps_the_step_count(device, tmp_path):
    runs = [{"table": (table := table_of_zeros(device)), "optimizer": ht.optim.Adam(table, lr=0.1)} for _ in range(2)]
    for gradient in 1.0, -2.0, 3.0:
        backward(runs[0]["table"], device, gradient)
        runs[0]["optimizer"].step()
    dcp.save(runs[0], checkpoint_id=tmp_path)
    dcp.load(runs[1], checkpoint_id=tmp_path)
    for run in runs:
        backward(run["table"], device)
        run["optimizer"].step()
    assert weight_7(runs[1]["table"]) == weight_7(runs[0]["table"])


def test_a_step_that_failed_on_a_full_disk_can_be_repeated(device, tmp_path):
    table = table_of_zeros(device, storage_dir=tmp_path)
    optimizer, scaler = ht.optim.SGD(table, lr=1, maximize=True), torch.amp.GradScaler(device.type, init_scale=4)
    scaler.scale(table(torch.tensor([7], device=device)).sum()).backward()
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        with pytest.raises(OSError):
            table.flush()
        with pytest.raises(OSError):
            scaler.step(optimizer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    scaler.step(optimizer)
    assert weight_7(table) == 1


def test_a_replicas_bad_batch_costs_no_later_batch(device):
    table = table_of_zeros(device)
    optimizer, batch = ht.optim.SGD(table, lr=1), Batch(1, torch.tensor([7], device=device), None, None)
    # So many that the first one's error reaches the host while later ones are being added.
    gradients = [torch.full((1, 4), value, device=device) for value in [math.nan] + [1.0] * 200]
    with contextlib.suppress(ValueError):
        _accumulate_all(table._core, [Contribution(batch, gradient, False) for gradient in gradients])
    with contextlib.suppress(ValueError):
        table.flush()
    backward(table, device)
    optimizer.step()
    assert weight_7(table) == -201
