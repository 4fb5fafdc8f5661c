"""A lookup and its backward pass as operators, which `torch.compile` can keep in one graph with the rest of a model.

A graph holds only tensors and numbers. So a module is passed as its number, and a batch's handle as a tensor.
"""

import array
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from hotrow.torch import _gradients
from hotrow.torch._batch import Batch
from hotrow.torch._library import define, keep_in_order, refuse_export
from hotrow.torch._registry import modules
from hotrow.torch._step import Handle, will_accumulate


class _Ticket(array.array):  # type: ignore[type-arg]
    """The memory of a handle's tensor, which holds the handle's number. So the handle lasts as long as the tensor."""

    handle: Handle


_tickets: weakref.WeakValueDictionary[int, _Ticket] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def look_up_in_graph(
    anchor: Tensor, module_number: int, batch: Batch, shape: tuple[int, ...], dtype: torch.dtype, is_trainable: bool
) -> Tensor:
    samples, indices, offsets, weights = batch
    counts = (samples, True) if isinstance(samples, list) else ([samples], False)
    given = anchor, weights, indices, offsets, module_number, *counts, shape, dtype, is_trainable
    output: Tensor = torch.ops.hotrow._lookup(*given, _gradients.casts_to_float16())[0]
    return output


def _batch(samples: list[int], is_variable: bool, indices: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Batch:
    return Batch(samples if is_variable else samples[0], indices, offsets, weights)


def _lookup(
    anchor: Tensor,
    weights: Tensor | None,
    indices: Tensor,
    offsets: Tensor | None,
    module_number: int,
    samples: list[int],
    is_variable: bool,
    shape: list[int],
    dtype: torch.dtype,
    is_trainable: bool,
    casts_to_float16: bool,
) -> tuple[Tensor, Tensor]:
    module, ticket = modules.numbered(module_number), _Ticket("q", [next(_numbers)])
    stepper = module._stepper
    stepper.note_context(module, casts_to_float16)
    batch = _batch(samples, is_variable, indices, offsets, weights)
    output, ticket.handle = stepper.forward(batch, tuple(shape), dtype, is_trainable)
    _tickets[ticket[0]] = ticket
    return output, torch.frombuffer(ticket, dtype=torch.int64)


def _fake_lookup(anchor: Tensor, weights: Tensor | None, indices: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    refuse_export()
    shape, dtype = rest[4:6]
    return indices.new_empty(shape, dtype=dtype), torch.empty(1, dtype=torch.int64, device="cpu")


def _lookup_backward(
    gradient: Tensor,
    handle_number: Tensor,
    anchor: Tensor,
    weights: Tensor | None,
    indices: Tensor,
    offsets: Tensor | None,
    module_number: int,
    samples: list[int],
    is_variable: bool,
    trains: bool,
    weighs: bool,
) -> tuple[Tensor, Tensor]:
    module, ticket = modules.numbered(module_number), _tickets.get(int(handle_number))
    # A hook that packs saved tensors may have kept only a copy of the number. The batch is then fetched again.
    handle = Handle(None, None, module._stepper.forward_context) if ticket is None else ticket.handle
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
        trains = trains and will_accumulate(torch.autograd.graph.get_gradient_edge(module.placeholder_autograd_tensor).node)
    batch = _batch(samples, is_variable, indices, offsets, weights)
    by_weight = module._stepper.backward(handle, batch, gradient, trains, weighs)
    return torch.empty_like(anchor), gradient.new_empty(0, dtype=torch.float32) if by_weight is None else by_weight


def _fake_backward(gradient: Tensor, handle_number: Tensor, anchor: Tensor, weights: Tensor | None, *rest: Any) -> Any:
    shape = weights.shape if weights is not None and rest[-1] else (0,)
    return torch.empty_like(anchor), gradient.new_empty(shape, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:4])
    ctx.numbers, ctx.count = inputs[4:7], len(inputs)


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    trains, weighs = ctx.needs_input_grad[:2]
    of_anchor, by_weight = torch.ops.hotrow._lookup_backward(gradient, *ctx.saved_tensors, *ctx.numbers, trains, weighs)
    return of_anchor if trains else None, by_weight if weighs else None, *[None] * (ctx.count - 2)


_BATCH = "Tensor anchor, Tensor? weights, Tensor indices, Tensor? offsets, int module, SymInt[] samples, bool is_variable"
define(
    "_lookup",
    f"({_BATCH}, SymInt[] shape, ScalarType dtype, bool is_trainable, bool casts_to_float16) -> (Tensor, Tensor)",
    _lookup,
    _fake_lookup,
)
define(
    "_lookup_backward",
    f"(Tensor gradient, Tensor handle, {_BATCH}, bool trains, bool weighs) -> (Tensor, Tensor)",
    _lookup_backward,
    _fake_backward,
)
torch.library.register_autograd("hotrow::_lookup", _differentiate, setup_context=_save)
# The compiler sees no use of a pass whose only result is the anchor's empty gradient, and would drop it.
keep_in_order("_lookup_backward")
