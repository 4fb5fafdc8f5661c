"""`hotrow.torch.nn` and `convert`, beside PyTorch's own modules."""

import copy
import inspect
import io
import itertools
import math

import hotrow.torch as ht
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hotrow.torch import _live, _placement
from support import close, pattern, raises_by_the_next_wait, same
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict


def assert_alike(name, device, inputs, **options):
    """Compares the output, the gradient of any per-sample weights, and the weights after a step."""
    theirs = getattr(torch.nn, name).from_pretrained(torch.randn(10, 5, device=device), freeze=False, **options)
    ours = getattr(ht.nn, name).from_pretrained(theirs.weight, freeze=False, placement="host", cache_bytes=64, **options)
    results = []
    for module, optimizer in (theirs, torch.optim.SGD(theirs.parameters(), 1)), (ours, ht.optim.SGD(ours, 1)):
        given = [
            each if each is None else each.to(device).clone().requires_grad_(each.is_floating_point()) for each in inputs
        ]
        output = module(*given)
        output.backward(torch.arange(output.numel(), device=device).sin().view(output.shape))
        optimizer.step()
        results.append(
            [output, module.state_dict(), [each.grad for each in given if each is not None and each.requires_grad]]
        )
    close(results[1], results[0])


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_the_arguments_are_pytorchs(name):
    def arguments(function):
        return [
            (each.name, each.default) for each in inspect.signature(function).parameters.values() if each.name != "options"
        ]

    for part in "__init__", "from_pretrained", "forward":
        assert arguments(getattr(getattr(ht.nn, name), part)) == arguments(getattr(getattr(torch.nn, name), part))


@pytest.mark.parametrize("padding_idx", [None, 3, -1])
def test_an_embedding_takes_ids_of_any_shape(device, padding_idx):
    for shape, dtype in itertools.product([(), (0,), (9,), (4, 7), (2, 0, 3), (2, 3, 1, 4)], [torch.int32, torch.int64]):
        assert_alike("Embedding", device, [torch.randint(10, shape, dtype=dtype)], padding_idx=padding_idx)
    assert_alike("Embedding", device, [torch.randint(10, (6, 8)).t()[::2]], padding_idx=padding_idx)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, 3])
def test_a_bag_pools_as_pytorchs_does(device, mode, padding_idx):
    ids, offsets = torch.tensor([3, 3, 1, 9, 3, 0, 4, 5, 7, 3]), torch.tensor([0, 0, 2, 5, 5, 9, 10])
    options = {"mode": mode, "padding_idx": padding_idx}
    for inputs in [ids, offsets], [ids.int(), offsets[:-1].int()], [ids.view(2, 5), None], [ids[:0], offsets[:2]]:
        assert_alike("EmbeddingBag", device, inputs, **options)
        if mode == "sum":
            assert_alike("EmbeddingBag", device, [*inputs, torch.randn(inputs[0].shape)], **options)
    assert_alike("EmbeddingBag", device, [ids, offsets], include_last_offset=True, **options)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, 3])
def test_bad_ids_and_offsets_are_named(device, mode, padding_idx):
    table = ht.nn.EmbeddingBag(10, 4, mode=mode, padding_idx=padding_idx, device=device)
    for ids, offsets, message in ([1, 10], [0], "id 10"), ([1, 2], [0, 7], "offset 7"), ([1, 2], [1], "offset 1"):
        with raises_by_the_next_wait(message):
            table(torch.tensor(ids, device=device), torch.tensor(offsets, device=device))


def test_a_gradient_that_is_not_finite_at_padding_is_ignored(device):
    table = ht.nn.Embedding(4, 2, padding_idx=0, device=device)
    optimizer, before = ht.optim.SGD(table, lr=1), table.get_weights([0, 1])
    table(torch.tensor([0, 1], device=device)).backward(torch.tensor([[math.nan], [1]], device=device).expand(2, 2))
    optimizer.step()
    same(table.get_weights([0, 1]), torch.stack([torch.zeros(2), before[1] - 1]))


def test_weights_start_normal_and_follow_pytorchs_generator(device):
    def weights(seed):
        torch.manual_seed(seed)
        return ht.nn.Embedding(5000, 20, device=device).state_dict()["weight"].flatten()

    found = weights(1)
    shares = torch.distributions.Normal(0, 1).cdf(found.sort().values)
    assert (shares - torch.linspace(0, 1, len(found))).abs().max() < 0.005 and found.abs().max() > 3.8
    same(weights(1), found)
    assert torch.corrcoef(torch.stack([found, weights(2)]))[0, 1].abs() < 0.02


def test_an_output_can_be_changed_in_place(device):
    table = ht.nn.Embedding.from_pretrained(pattern(0, 8).to(device), freeze=False)
    optimizer = ht.optim.SGD(table, lr=1)
    table(torch.tensor([[7]], device=device)).mul_(3).sum().backward()
    optimizer.step()
    same(table.get_weights([7]), pattern(0, 8)[7:] - 3)


def test_the_state_is_the_weight_and_loads_both_ways(device):
    theirs, ours = (torch.nn.Sequential(kind.Embedding(8, 4, device=device)) for kind in (torch.nn, ht.nn))
    theirs.load_state_dict(state := ours.state_dict())
    assert list(state) == ["0.weight"]
    same(theirs[0].weight.detach(), ours[0].get_weights(range(8)))
    torch.save({"0.weight": pattern(0, 8).double()}, file := io.BytesIO())
    ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    ours.state_dict()["0.weight"].mul_(2)
    for bad, message in [
        ({"0.weight": torch.ones(8, 3)}, "size mismatch for 0.weight"),
        ({"0.weight": torch.ones(8, 4).index_fill_(0, torch.tensor(7), math.inf)}, "not finite"),
        ({}, 'Missing key.*"0.weight"'),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ours.load_state_dict(bad)
    same(ours[0].get_weights(range(8)), 2 * pattern(0, 8))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_in_place(tmp_path):
    saved, first, second = (torch.nn.Sequential(ht.nn.Embedding(8, 4)) for _ in range(3))
    dcp.save(get_model_state_dict(saved), checkpoint_id=tmp_path)
    dcp.load(first.state_dict(), checkpoint_id=tmp_path)
    set_model_state_dict(second, get_model_state_dict(saved))
    same([first.state_dict(), second.state_dict()], [saved.state_dict()] * 2)


def test_weight_is_a_view_that_can_be_initialized_and_frozen(device, monkeypatch):
    monkeypatch.setattr(_live, "PIECE_WEIGHTS", 12)
    table, ids = ht.nn.Embedding(8, 4, device=device), torch.tensor([7], device=device)
    weight, optimizer = table.weight, ht.optim.Adagrad(table)
    assert (weight.shape, weight.device.type, weight.requires_grad) == ((8, 4), device.type, True)
    torch.nn.init.uniform_(weight, 5, 6)
    assert ((values := table.get_weights(range(8))) >= 5).all() and values.unique().numel() == 32
    weight.data[7].zero_()
    assert not table(ids).any()
    with pytest.raises(NotImplementedError, match="through a table's `weight`"):
        (table(ids) @ table.weight.T).sum().backward()
    with pytest.raises(NotImplementedError, match="sharing `weight`"):
        table.weight = torch.nn.Parameter(torch.ones(8, 4))
    table.weight.requires_grad = False
    assert not table(ids).requires_grad and not table.weight.requires_grad and optimizer


def test_to_keeps_the_weights_and_the_optimizers_state(device):
    table, ids = ht.nn.Embedding.from_pretrained(pattern(0, 8), freeze=False), torch.tensor([7])
    optimizer = ht.optim.Adagrad(table, lr=1)
    table(ids).sum().backward()
    with pytest.raises(RuntimeError, match="while it has a gradient"):
        table.half()
    optimizer.step()
    with pytest.raises(NotImplementedError, match="float64"):
        table.double()
    output = table.to(device, torch.bfloat16)(ids.to(device))
    assert (output.dtype, output.device.type, table.weight.dtype) == (torch.bfloat16, device.type, torch.bfloat16)
    same(table.float().cpu().get_weights([7]), pattern(0, 8)[7:] - 1)
    state = optimizer.state_dict()["state"][0]
    assert (state["step"], state["sum"].sum()) == (1, 4)


def test_a_table_on_the_meta_device_takes_no_memory_until_it_is_used(device):
    with torch.device("meta"):
        assert ht.nn.Embedding(1 << 40, 128).state_dict()["weight"].is_meta
        new, loaded = ht.nn.Embedding(8, 4), ht.nn.Embedding(8, 4)
    new.to_empty(device=device)
    before = new.get_weights([0])
    new.reset_parameters()
    assert before.all() and not new.get_weights([0]).equal(before)
    loaded.load_state_dict({"weight": pattern(0, 8).to(device)}, assign=True)
    same(loaded(torch.tensor([7], device=device)), pattern(0, 8)[7:])


def test_a_copy_has_the_weights_and_a_life_of_its_own(device):
    table = ht.nn.EmbeddingBag(8, 4, device=device)
    untouched = copy.deepcopy(table)
    same(untouched.state_dict(), table.state_dict())
    table.weight.data.fill_(2)
    torch.save(table, file := io.BytesIO())
    table.weight.data.fill_(3)
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert restored(torch.tensor([[1, 2]], device=device)).tolist() == [[2] * 4]


def test_a_table_goes_behind_the_cache_once_it_does_not_fit(device, monkeypatch):
    monkeypatch.setattr(_placement, "free_bytes", lambda device: 100_000)
    table = ht.nn.Embedding(1000, 16, device=device)
    table.set_weights(torch.ones(1, 16), [7])
    before = table.state_dict()
    assert table.placement == "device"
    optimizer = ht.optim.Adam(table)
    assert (table.placement, len(optimizer.param_groups)) == ("host", 1)
    same(table.state_dict(), before)


def test_a_store_keeps_its_rows_when_the_table_moves_and_is_not_overwritten(device, tmp_path):
    with ht.nn.Embedding.from_pretrained(pattern(0, 8), storage_dir=tmp_path) as table:
        same(table.to(device)(torch.arange(8, device=device)), pattern(0, 8))
        with pytest.raises(NotImplementedError, match="dtype"):
            table.half()
    with pytest.raises(ValueError, match="closed"):
        table(torch.arange(8, device=device))
    with pytest.raises(FileExistsError):
        ht.nn.Embedding.from_pretrained(torch.ones(8, 4), storage_dir=tmp_path)
    with ht.nn.Embedding(8, 4, storage_dir=tmp_path) as table:
        assert table.placement == "disk"
        same(table.get_weights(range(8)), pattern(0, 8))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_norm": 1.0}, NotImplementedError, "`max_norm`"),
        ({"scale_grad_by_freq": True}, NotImplementedError, "`scale_grad_by_freq`"),
        ({"dtype": torch.float64}, NotImplementedError, "`dtype`"),
        ({"padding_idx": 8}, ValueError, "`padding_idx` is 8"),
        ({"embedding_dim": 0}, ValueError, "width 0"),
        ({"placement": "gpu"}, ValueError, "`placement`"),
        ({"placement": "disk"}, ValueError, "`storage_dir`"),
        ({"cache_byte": 1}, TypeError, "`cache_byte`"),
    ],
)
def test_what_is_lacking_or_wrong_is_refused_by_name(options, error, message):
    for kind in ht.nn.Embedding, ht.nn.EmbeddingBag:
        with pytest.raises(error, match=message):
            kind(**{"num_embeddings": 8, "embedding_dim": 4} | options)


def test_convert_replaces_the_large_tables_or_none():
    class Scaled(torch.nn.Embedding):
        pass

    large, frozen = (
        torch.nn.Embedding(100, 4, padding_idx=2),
        torch.nn.EmbeddingBag(100, 4, mode="max").requires_grad_(False),
    )
    model = torch.nn.ModuleList([large, torch.nn.Sequential(large), frozen, torch.nn.Embedding(3, 4), Scaled(100, 4)]).eval()
    before, head = copy.deepcopy(model.state_dict()), torch.nn.Linear(4, 100)
    head.weight = frozen.weight
    for extra, message in (head, "`0.2` being shared"), (torch.nn.Embedding(100, 4, max_norm=1), "`1`: .*`max_norm`"):
        with pytest.raises(NotImplementedError, match=message):
            ht.convert(torch.nn.ModuleList([model, extra]), 100)
    assert model[0] is large and ht.convert(model, 100) is model
    assert [type(each) for each in (model[0], *model[2:])] == [
        ht.nn.Embedding,
        ht.nn.EmbeddingBag,
        torch.nn.Embedding,
        Scaled,
    ]
    assert model[1][0] is model[0] and not (model[0].training or model[2].weight.requires_grad)
    assert (model[0].padding_idx, model[2].mode) == (2, "max")
    same(model.state_dict(), before)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_code_that_initialises_pytorchs_tables_finds_ours(device, kind):
    def initialise(module):
        if isinstance(module, getattr(torch.nn, kind)):
            module.weight.data.fill_(3)
            module.weight.data /= 2

    model = torch.nn.Sequential(getattr(ht.nn, kind)(4, 2, device=device)).apply(initialise)
    assert model[0].weight.tolist() == [[1.5, 1.5]] * 4


def test_initialising_a_resumed_table_is_refused_and_keeps_its_rows(device, tmp_path):
    with ht.nn.Embedding(4, 2, device=device, storage_dir=tmp_path) as table:
        assert not table.is_resumed
        torch.nn.init.ones_(table.weight)
    with ht.nn.Embedding(4, 2, device=device, storage_dir=tmp_path) as table:
        assert table.is_resumed
        for initialise in torch.nn.init.normal_, torch.nn.init.xavier_uniform_, torch.nn.init.zeros_:
            with pytest.raises(RuntimeError, match="is_resumed"):
                initialise(table.weight)
        table.weight.data[0].zero_()
        assert table.weight.tolist() == [[0, 0]] + [[1, 1]] * 3


@pytest.mark.parametrize(("name", "value"), [("mode", "sum"), ("max_norm", 1.0), ("padding_idx", 0), ("num_embeddings", 9)])
def test_changing_a_setting_later_is_refused(name, value):
    table = ht.nn.EmbeddingBag(4, 2)
    setattr(table, name, getattr(table, name))
    with pytest.raises(NotImplementedError, match=name):
        setattr(table, name, value)


def test_an_averaged_model_is_refused_unless_its_tables_are_frozen():
    model = torch.nn.Sequential(ht.nn.Embedding(4, 2), torch.nn.Linear(2, 1))
    with pytest.raises(NotImplementedError, match="AveragedModel"):
        torch.optim.swa_utils.AveragedModel(model)
    model[0].requires_grad_(False)
    assert torch.optim.swa_utils.AveragedModel(model).module[0].weight.equal(model[0].weight)


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
def test_convert_takes_a_device_and_a_dtype(device, built_on):
    table = ht.convert(torch.nn.Embedding(4, 2, device=built_on), 1, device=device, dtype=torch.float16)
    rows = table(torch.tensor([3], device=device))
    assert (rows.device.type, rows.dtype) == (device.type, torch.float16)


def test_a_thread_that_flushes_subnormals_gets_the_same_sums():
    """Small work runs on the caller's thread, and other work on hotrow's."""
    bags = ht.nn.EmbeddingBag.from_pretrained(torch.full((1, 1), 2.0**-140), mode="sum")
    few, many = torch.zeros(1, 2, dtype=torch.int64), torch.zeros(100_000, 2, dtype=torch.int64)
    expected = bags(many)[0].view(torch.int32).item()
    try:
        assert torch.set_flush_denormal(True)
        assert bags(few).view(torch.int32).item() == expected == 1 << 10
    finally:
        torch.set_flush_denormal(False)
