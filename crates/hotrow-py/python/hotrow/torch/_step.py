"""The forward and backward pass of a set of tables."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hotrow import _native
from hotrow.torch._batch import Batch, Queue
from hotrow.torch._lending import Call, uncompiled
from hotrow.torch._settings import Settings

Gradients: TypeAlias = tuple[None, Tensor | None, None, None, None]


class Stepper:
    def __init__(self, tables: _native.Tables, settings: Settings, output_dtype: torch.dtype) -> None:
        self.tables = tables
        self.widths = [settings.tables[table].width for table in settings.features]
        # The batches that were given to the tables, and their ids.
        self.batches = self.ids = 0
        self._is_pooled = settings.pooling != "none"
        self._output_dtype = output_dtype
        self._queue = Queue()

    def prefetch(self, batch: Batch, is_trainable: bool) -> None:
        self._queue.check_room()
        self._queue.add(batch, self.begin(Call(batch.indices.device), batch, is_trainable), is_trainable)

    def begin(self, call: Call, batch: Batch, is_trainable: bool) -> _native.Prefetched:
        prefetched = self.tables.prefetch(call.stream, batch.lend(call), is_trainable)
        self._count(batch)
        return prefetched

    def forward(self, batch: Batch, is_trainable: bool) -> tuple[Tensor, _native.Prefetched | None]:
        call = Call(batch.indices.device)
        shape = batch.pooled_shape(self.widths) if self._is_pooled else (batch.indices.numel(), self.widths[0])
        output, lent = call.result(shape, self._output_dtype)
        # One that cannot be used still holds its rows on the device while they are asked for again.
        waiting = self._queue.take(batch)
        if waiting and waiting.serves(batch, is_trainable):
            prefetched = waiting.prefetched
        elif is_trainable:
            prefetched = self.begin(call, batch, True)
        else:
            self.tables.lookup(call.stream, batch.lend(call), lent)
            self._count(batch)
            return output, None
        self.tables.forward(call.stream, prefetched, lent)
        return output, prefetched

    def _count(self, batch: Batch) -> None:
        self.batches += 1
        self.ids += batch.indices.numel()


class Step(torch.autograd.Function):
    """`anchor` stands for the rows: they are updated if it requires a gradient, though it gets none."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, weights: Tensor | None, stepper: Stepper, batch: Batch, wanted: Tensor | None
    ) -> Tensor:
        output, ctx.prefetched = stepper.forward(batch, True)
        ctx.stepper, ctx.samples = stepper, batch.samples
        ctx.save_for_backward(batch.indices, batch.offsets, weights, wanted)
        return output

    @staticmethod
    @uncompiled
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        # The guard matters only while a graph is being created.
        guarded: Callable[[Any, Tensor], Gradients] = _guarded_backward if torch.is_grad_enabled() else _backward
        return guarded(ctx, gradient)


def _backward(ctx: Any, gradient: Tensor) -> Gradients:
    stepper, call = ctx.stepper, Call(gradient.device)
    updates, weighs = ctx.needs_input_grad[:2]
    indices, offsets, weights, wanted = ctx.saved_tensors
    batch = Batch(ctx.samples, indices, offsets, weights)
    # It is spent if the graph was retained, or the rows have been replaced since.
    prefetched = stepper.begin(call, batch, True) if ctx.prefetched.is_spent else ctx.prefetched
    by_weight, lent = call.result((indices.numel(),), torch.float32) if weighs else (None, None)
    stepper.tables.backward(call.stream, prefetched, call.lend(gradient), lent, updates)
    if by_weight is not None and wanted is not None:
        by_weight.masked_fill_(wanted.to(gradient.device)[batch.feature_of_each_id(len(stepper.widths))] == 0, 0)
    return None, None if by_weight is None else by_weight.view(weights.shape), None, None, None


_guarded_backward = once_differentiable(_backward)
