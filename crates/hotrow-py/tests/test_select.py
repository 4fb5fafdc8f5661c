"""`group_index_select_dim0` and its gradient, against FBGEMM's."""

import fbgemm_gpu  # noqa: F401
import hotrow.torch  # noqa: F401
import pytest
import torch
from support import close, moved, raises_by_the_next_wait, same, shifted, strided

select = torch.ops.hotrow.group_index_select_dim0


def group(dtype=torch.float32, integers=torch.int64):
    """Inputs and indices for a select. The inputs are small integers, whose sums are exact in any order and type."""
    members = [((9, 3), 21), ((40, 16), 7), ((5,), 3), ((6, 2, 5), 11), ((4, 8), 0), ((1, 1), 1)]
    inputs = [torch.randint(-4, 5, shape).to(dtype) for shape, _ in members]
    return inputs, [torch.randint(0, shape[0], (picks,), dtype=integers) for shape, picks in members]


def leaves(device, tensors):
    return [tensor.detach().to(device).requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("integers", [torch.int64, torch.int32])
def test_results_and_gradients_are_fbgemms(device, dtype, integers):
    inputs, indices = group(dtype, integers)
    ours, theirs = leaves(device, inputs), leaves("cpu", inputs)
    found = select(ours, moved(device, *indices))
    # FBGEMM's backward pass needs a group's members to have the same number of dimensions.
    expected = [torch.ops.fbgemm.group_index_select_dim0([each], [picks])[0] for each, picks in zip(theirs, indices)]
    same(found, expected)
    gradients = [torch.randint_like(output, -4, 5) for output in expected]
    same(torch.autograd.grad(found, ours, moved(device, *gradients)), torch.autograd.grad(expected, theirs, gradients))


@pytest.mark.parametrize("change", [strided, shifted, lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1)])
def test_strided_tensors_are_read_as_they_are(device, change):
    inputs, indices = group()
    found = select([*map(change, moved(device, *inputs))], [*map(change, moved(device, *indices))])
    same(found, [tensor[picks] for tensor, picks in zip(inputs, indices)])


def test_unused_outputs_frozen_inputs_and_second_derivatives(device):
    def derivatives(select):
        torch.manual_seed(2)
        inputs, indices = group()
        wanted = leaves(device, inputs[:3])
        outputs = select([*wanted, *moved(device, *inputs[3:])], moved(device, *indices))
        outputs[0].mul_(2)
        first = torch.autograd.grad(outputs[0].square().sum() + outputs[2].sum(), wanted[::2], create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), wanted[0])

    close(derivatives(select), derivatives(lambda inputs, indices: [each[picks] for each, picks in zip(inputs, indices)]))


def test_each_gradient_has_storage_of_its_own(device):
    shapes = [(3, 4), (5, 8), (0, 4), (2, 4), (8,), (7, 2, 4), (1, 8), (4,)]
    inputs = leaves(device, map(torch.zeros, shapes))
    indices = [torch.randint(0, max(rows, 1), (6 if rows else 0,)) for rows, *_ in shapes]
    gradients = [torch.randint(-4, 5, (len(picks), *shape[1:])).float() for picks, shape in zip(indices, shapes)]
    expected = [torch.zeros(shape).index_add_(0, picks, each) for shape, picks, each in zip(shapes, indices, gradients)]
    for passes in 1, 2:
        torch.autograd.backward(select(inputs, moved(device, *indices)), moved(device, *gradients))
        same([each.grad for each in inputs], [passes * each for each in expected])
    # `torch.save` writes a tensor's whole storage.
    assert [each.grad.untyped_storage().nbytes() for each in inputs] == [each.nbytes for each in expected]


@pytest.mark.parametrize("id", [-1, 40])
def test_a_bad_id_is_named(device, id):
    inputs, indices = group()
    indices[1][5] = id
    with raises_by_the_next_wait(f"member 1 has id {id} at position 5"):
        select(moved(device, *inputs), moved(device, *indices))


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_the_real_and_the_fake_refuse_the_same_shapes(where):
    rows, ids = torch.zeros(3, 2, device=where), torch.zeros(2, dtype=torch.int64, device=where)
    for inputs, indices, message in [
        ([rows, rows], [ids], "member 1 has no ids"),
        ([rows], [ids, ids], "member 1 has no input"),
        ([rows[0, 0]], [ids], "no dimension"),
        ([rows], [ids[None]], "must have one dimension"),
        ([], [], "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            select(inputs, indices)


def test_a_wrong_type_is_named():
    rows, ids = torch.zeros(3, 2), torch.zeros(2, dtype=torch.int64)
    for inputs, indices, message in [
        ([rows.double()], [ids], r"`input_group\[0\]` is float64"),
        ([rows, rows.half()], [ids, ids], r"`input_group\[1\]` is float16, and must be float32"),
        ([rows], [ids.float()], r"`indices_group\[0\]` is float32"),
    ]:
        with pytest.raises(TypeError, match=message):
            select(inputs, indices)


def test_opcheck(device):
    inputs, indices = group()
    outcomes = torch.library.opcheck(select.default, (leaves(device, inputs), moved(device, *indices)))
    assert set(outcomes.values()) == {"SUCCESS"}
