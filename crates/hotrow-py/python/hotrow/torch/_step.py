"""The forward and backward pass of a set of tables."""

import math
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hotrow import _native
from hotrow.torch import _gradients, _refills
from hotrow.torch._batch import Batch, Queue, Waiting
from hotrow.torch._core import Core
from hotrow.torch._lending import Call, uncompiled

Gradients: TypeAlias = tuple[None, Tensor | None, None, None, None]


class Stepper:
    def __init__(self, core: Core, output_dtype: torch.dtype, warns_of_skips: bool) -> None:
        self.core, self.tables, settings = core, core.tables, core.settings
        self.widths = [settings.tables[table].width for table in settings.features]
        # The batches that were given to the tables, and their ids.
        self.batches = self.ids = 0
        self.loss_scale: _gradients.LossScale = None
        self.surroundings = _gradients.Surroundings()
        self._is_pooled = settings.pooling != "none"
        self._output_dtype = output_dtype
        self._warns_of_skips = warns_of_skips
        self._queue = Queue()
        self._refills = _refills.LateCheck(self.tables)

    def prefetch(self, batch: Batch, is_trainable: bool) -> None:
        self._queue.check_room()
        self._refills.check()
        call = Call(batch.indices.device)
        # The native call then orders this copy before the forward pass, whatever their streams.
        is_alike = batch.indices.device == batch.offsets.device
        contents = _refills.contents(batch.indices, batch.offsets) if is_alike else batch.indices
        self._queue.add(batch, self.begin(call, batch, is_trainable), is_trainable, contents)

    def begin(self, call: Call, batch: Batch, is_trainable: bool) -> _native.Prefetched:
        prefetched = self.tables.prefetch(call.stream, batch.lend(call), is_trainable)
        self._count(batch)
        return prefetched

    def forward(self, batch: Batch, is_trainable: bool) -> tuple[Tensor, _native.Prefetched | None, Tensor | None]:
        """The output, its batch if that can train, and on a GPU whether it was prefetched with other ids."""
        self._refills.check()
        call = Call(batch.indices.device)
        shape = batch.pooled_shape(self.widths) if self._is_pooled else (batch.indices.numel(), self.widths[0])
        output, lent = call.result(shape, self._output_dtype)
        # One that cannot be used still holds its rows on the device while they are asked for again.
        waiting = self._queue.take(batch)
        prefetched = is_refilled = None
        if waiting and waiting.serves(batch, is_trainable) and not _is_known_to_be_refilled(waiting, batch):
            prefetched = waiting.prefetched
            self.tables.forward(call.stream, prefetched, lent)
            if _is_compared_late(batch):
                present = _refills.contents(call.keep(batch.indices), call.keep(batch.offsets))
                is_refilled = self._refills.compare(call.keep(waiting.contents), present)
        elif is_trainable:
            prefetched = self.begin(call, batch, True)
            self.tables.forward(call.stream, prefetched, lent)
        else:
            self.tables.lookup(call.stream, batch.lend(call), lent)
            self._count(batch)
        if self._warns_of_skips:
            self.report()
        return output, prefetched, is_refilled

    def wait(self) -> None:
        """Waits, and tells the caller what the device has found."""
        try:
            self.tables.wait()
        finally:
            self.report()

    def report(self) -> None:
        """Tells the caller what the device has found so far. It does not wait."""
        self._refills.check()
        if self._warns_of_skips and (skipped := self.tables.take_skipped()):
            warnings.warn(skipped, RuntimeWarning, stacklevel=2)

    def _count(self, batch: Batch) -> None:
        self.batches += 1
        self.ids += batch.indices.numel()


def _is_compared_late(batch: Batch) -> bool:
    return batch.indices.is_cuda


def _is_known_to_be_refilled(waiting: Waiting, batch: Batch) -> bool:
    return not _is_compared_late(batch) and not waiting.contents.equal(_refills.contents(batch.indices, batch.offsets))


class Step(torch.autograd.Function):
    """`anchor` stands for the rows: they are updated whenever it would get a `grad`, though it gets none."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, weights: Tensor | None, stepper: Stepper, batch: Batch, wanted: Tensor | None
    ) -> Tensor:
        output, ctx.prefetched, ctx.is_refilled = stepper.forward(batch, True)
        ctx.stepper, ctx.samples, ctx.surroundings = stepper, batch.samples, stepper.surroundings
        ctx.save_for_backward(batch.indices, batch.offsets, weights, wanted)
        return output

    @staticmethod
    @uncompiled
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        # The guard matters only while a graph is being created.
        guarded: Callable[[Any, Tensor], Gradients] = _guarded_backward if torch.is_grad_enabled() else _backward
        return guarded(ctx, gradient)


def _accumulates_into_anchor(ctx: Any) -> bool:
    """It does not under `torch.autograd.grad`, or if the `inputs` of `backward` leave the anchor out."""
    try:
        return bool(torch._C._will_engine_execute_node(ctx.next_functions[0][0]))
    except RuntimeError:
        # PyTorch raises when the anchor is among the inputs of `torch.autograd.grad`.
        return False


def _backward(ctx: Any, gradient: Tensor) -> Gradients:
    stepper, call = ctx.stepper, Call(gradient.device)
    updates, weighs = ctx.needs_input_grad[:2]
    updates = updates and _accumulates_into_anchor(ctx)
    if updates:
        ctx.surroundings.check(stepper.loss_scale)
    indices, offsets, weights, wanted = ctx.saved_tensors
    batch = Batch(ctx.samples, indices, offsets, weights)
    # It is spent if the graph was retained, or the rows have been replaced since.
    prefetched = stepper.begin(call, batch, True) if ctx.prefetched.is_spent else ctx.prefetched
    by_weight = None
    if weighs:
        by_weight, lent = call.result((indices.numel(),), torch.float32)
        stepper.tables.weights_gradient(call.stream, prefetched, call.lend(gradient), lent)
        if wanted is not None:
            by_weight.masked_fill_(wanted.to(gradient.device)[batch.feature_of_each_id(len(stepper.widths))] == 0, 0)
    if updates:
        unscaled = None if stepper.loss_scale is None else _gradients.unscaled(gradient, stepper.loss_scale, stepper)
        applied = gradient if unscaled is None else unscaled
        if ctx.is_refilled is not None:
            # The tables refuse such a gradient, so the rows of the old ids stay as they are.
            applied = applied.masked_fill(call.keep(ctx.is_refilled), math.nan)
        stepper.core.note_step()
        stepper.tables.backward(call.stream, prefetched, call.lend(applied), unscaled is not None)
    else:
        prefetched.spend()
    return None, None if by_weight is None else by_weight.view(weights.shape), None, None, None


_guarded_backward = once_differentiable(_backward)
