"""Grouped index select, and its gradient."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotrow import _native
from hotrow.torch._library import LIBRARY, bypass_dispatcher, define


def _shapes(inputs: Sequence[tuple[int, ...]], indices: Sequence[tuple[int, ...]]) -> list[list[int]]:
    if not inputs and not indices:
        raise ValueError("`input_group` is empty")
    return _native.select_shapes(list(inputs), list(indices))


def _select(inputs: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
    return _native.select(inputs, indices, None)


def _fake_select(inputs: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
    # `select_shapes` takes only integers. So each symbolic length is replaced by a number that is no other length of that
    # member of the group, and `meanings` maps the numbers back.
    groups: tuple[list[tuple[int, ...]], ...] = [], []
    meanings: list[dict[int, int]] = []
    for member in itertools.zip_longest(inputs, indices):
        shapes = [(group, tensor.shape) for group, tensor in zip(groups, member) if tensor is not None]
        meaning = {length: length for _, shape in shapes for length in shape if isinstance(length, int)}

        def stand_in(length: int, meaning: dict[int, int] = meaning) -> int:
            if isinstance(length, int):
                return length
            unused = next(number for number in itertools.count(1) if number not in meaning)
            meaning[unused] = length
            return unused

        for group, shape in shapes:
            group.append(tuple(map(stand_in, shape)))
        meanings.append(meaning)
    members = zip(inputs, meanings, _shapes(*groups))
    return [tensor.new_empty([meaning[length] for length in shape]) for tensor, meaning, shape in members]


def _fake_sum_picks(gradients: list[Tensor], indices: list[Tensor], rows: list[int]) -> list[Tensor]:
    return [gradient.new_empty(count, *gradient.shape[1:]) for count, gradient in zip(rows, gradients, strict=True)]


define("group_index_select_dim0", "(Tensor[] input_group, Tensor[] indices_group) -> Tensor[]", _select, _fake_select)
define(
    "_sum_picks", "(Tensor[] grad_group, Tensor[] indices_group, SymInt[] rows) -> Tensor[]", _native.select, _fake_sum_picks
)
_SELECT, _SUM_PICKS = torch.ops.hotrow.group_index_select_dim0.default, torch.ops.hotrow._sum_picks.default


class _Select(torch.autograd.Function):
    """Runs the select, or `_sum_picks` if `rows` is given. Each of the two operators is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, indices: list[Tensor], rows: list[int] | None, *values: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*indices)
        ctx.rows = [tensor.size(0) for tensor in values if tensor.dim()] if rows is None else None
        return tuple(_below_autograd(values, indices, rows))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_with_autograd(gradients, ctx.saved_tensors, ctx.rows)


def _below_autograd(values: Sequence[Tensor], indices: list[Tensor], rows: list[int] | None) -> list[Tensor]:
    if not torch.compiler.is_compiling() and _native.is_eager((values, indices)):
        return _native.select(values, indices, rows)
    with torch._C._AutoDispatchBelowAutograd():
        results: list[Tensor] = _SELECT(values, indices) if rows is None else _SUM_PICKS(values, indices, rows)
    return results


def _with_autograd(values: Sequence[Tensor], indices: list[Tensor], rows: list[int] | None = None) -> list[Tensor]:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in values):
        return list(_Select.apply(indices, rows, *values))
    return _below_autograd(values, indices, rows)


# `torch.library.register_autograd` would take as long to flatten the lists as a GPU does to select from them.
LIBRARY.impl(_SELECT, _with_autograd, "Autograd")
LIBRARY.impl(_SUM_PICKS, _with_autograd, "Autograd")
bypass_dispatcher("group_index_select_dim0", _with_autograd)
