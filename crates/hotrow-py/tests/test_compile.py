"""The operators and modules under `torch.compile` and tracing."""

import copy
import itertools

import hotrow.torch as ht
import loops
import pytest
import torch
from hotrow.torch import Calibrator, _compiled
from support import batch_of, close, moved, pattern, patterned, same
from test_binning import NAMES, arguments
from torch.fx.experimental.proxy_tensor import make_fx


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    # A cached graph would hide a change to a fake or a gradient.
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


@pytest.mark.parametrize("name", NAMES)
def test_calibration_compiles_whole(device, name):
    operator = getattr(torch.ops.hotrow, name)
    compiled = torch.compile(lambda *given: operator(*given), fullgraph=True, dynamic=True)
    for shape in (7, 3), (10, 2):
        given = moved(device, *arguments(name, shape).values())
        same(compiled(*given), operator(*given))


def test_select_compiles_whole_and_once_for_any_size(device):
    def model(one, other, ids, other_ids):
        picked = torch.ops.hotrow.group_index_select_dim0([one * 2, other], [ids, other_ids])
        return picked[0].sin(), picked[1].t().cos()

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for stance, size in ("default", 5), ("fail_on_recompile", 14):
        inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((size, 3), (size + 1, 4))]
        indices = [torch.randint(0, size, (picks,), device=device) for picks in (size + 2, size + 6)]
        with torch.compiler.set_stance(stance):
            found, expected = compiled(*inputs, *indices), model(*inputs, *indices)
        close(found, expected)
        gradients = [torch.randn_like(output) for output in expected]
        close(torch.autograd.grad(found, inputs, gradients), torch.autograd.grad(expected, inputs, gradients))


def test_embedding_bags_compile_whole_and_update_in_the_backward_pass(device):
    module = patterned(device)
    compiled = torch.compile(lambda *batch: (module(*batch) * 2).sum(), fullgraph=True)
    for _ in range(3):
        module.prefetch(*(batch := batch_of(device, [0, 1, 2, 3], [4, 5, 6, 7])))
        compiled(*batch).backward()
    torch.autograd.grad(compiled(*batch), list(module.parameters()))
    same(module.get_weights(0), pattern(0, 8) - 6)
    assert module.get_uvm_cache_stats()[0] == 4
    with torch.autocast(device.type, torch.float16), pytest.raises(RuntimeError, match="set_loss_scale"):
        compiled(*batch).backward()


@pytest.mark.parametrize(("mode", "backend"), [("sum", "inductor"), ("mean", "aot_eager"), ("max", "aot_eager")])
def test_a_model_with_tables_compiles_whole_and_once_for_any_size(device, mode, backend):
    eager = ht.convert(loops.Model(mode, 0), 0, placement="host").to(device)
    model, generator = copy.deepcopy(eager), torch.Generator().manual_seed(1)
    compiled, optimizer = (
        torch.compile(model, fullgraph=True, dynamic=True, backend=backend),
        ht.optim.SGD([eager, model], 1),
    )
    batches = (loops.draw_batch(generator, device) for _ in itertools.count())
    # PyTorch compiles again for a length of 1, for lengths that were equal and no longer are, and for its own maximum.
    for number, batch in zip(range(4), (each for each in batches if len({1, 3, len(each[1]), len(each[2])}) == 4)):
        weights = [batch.pop().requires_grad_()]
        weights.append(weights[0].detach().requires_grad_())
        with torch.compiler.set_stance("fail_on_recompile" if number and mode != "max" else "default"):
            losses = [each(*batch, weight) for each, weight in zip((compiled, eager), weights)]
        sum(losses).backward()
        optimizer.step()
        close([losses[0], weights[0].grad], [losses[1], weights[1].grad])
    close(model.state_dict(), eager.state_dict())
    with torch.no_grad():
        close(compiled(*batch, weights[0]), eager(*batch, weights[0]))
    # A forward pass that gets no backward pass frees its batch with its graph.
    compiled(*batch, weights[0])
    assert not _compiled._tickets


def test_a_calibrator_compiles_whole_and_its_calls_keep_their_order(device):
    def model(calibrator, logits, labels):
        segments = labels.long()
        before = calibrator.apply(logits * 2, segments)
        calibrator.accumulate(logits * 2, labels, segments)
        return logits.sum(), before, calibrator.apply(logits * 2, segments), *calibrator.apply_with_bins(logits, segments)

    eager = Calibrator(4, segments=2, in_use_above=0, device=device)
    copied, compiled = copy.deepcopy(eager), torch.compile(model, fullgraph=True, dynamic=True)
    for count in 7, 12:
        logits, labels = torch.randn(count, device=device, requires_grad=True), torch.rand(count, device=device).round()
        found = compiled(copied, logits, labels)
        close(found, model(eager, logits, labels))
        found[0].backward()
        assert not found[1].equal(found[2])
    same(copied.counts(), eager.counts())


@pytest.mark.parametrize("trace", [torch.jit.trace, lambda function, example: make_fx(function)(example)])
def test_a_trace_has_the_operators_and_refuses_the_rest(trace):
    rows, ids = pattern(0, 8), torch.tensor([0, 1])
    traced = trace(lambda ids: torch.ops.hotrow.group_index_select_dim0([rows], [ids])[0], ids)
    same(traced(ids + 2), rows[2:4])
    calibrator, module = Calibrator(4), patterned(rows.device).requires_grad_(False)
    for function in lambda ids: calibrator.apply(ids.float()), lambda ids: module(ids, ids):
        with pytest.raises(NotImplementedError, match="can be traced"):
            trace(function, ids)


def test_an_export_refuses_a_table():
    with pytest.raises(NotImplementedError, match="can be exported"):
        torch.export.export(ht.nn.Embedding(8, 4), (torch.tensor([1]),))


def test_an_operator_that_something_observes_goes_through_the_dispatcher():
    name = "histogram_binning_calibration"
    operator, given = getattr(torch.ops.hotrow, name), [*arguments(name).values()]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        expected = operator(*given)
    assert f"hotrow::{name}" in [each.name for each in profile.events()]
    same(operator(*given), expected)
    assert operator(*moved("meta", *given))[0].is_meta
    logits = torch.stack([given[0]] * 2)
    same(torch.vmap(lambda logit: operator(logit, *given[1:])[0])(logits), torch.stack([expected[0]] * 2))
