"""The forward and backward pass of a set of tables. Every module is an adapter over these, eagerly and when compiled."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hotrow import _native
from hotrow.torch import _gradients, _overwritten_ids
from hotrow.torch._batch import Batch, Queue, Waiting
from hotrow.torch._core import Core
from hotrow.torch._lending import keep_for_stream, uncompiled
from hotrow.torch._pending import Pending
from hotrow.torch._state import count_ranks

_NO_OPTIMIZER = (
    "a backward pass reached a table that has no optimizer; give it one from `hotrow.torch.optim`, and keep that alive, or "
    "freeze the table with `requires_grad_(False)`"
)


class Handle(NamedTuple):
    """What a forward pass leaves for its backward pass."""

    prefetched: _native.Prefetched | None
    # A flag on the GPU, if the batch was prefetched from GPU tensors.
    is_overwritten: Tensor | None
    context: _gradients.ForwardContext


class Begun(NamedTuple):
    """A prefetched batch, for a caller that itself pairs it with its forward pass."""

    prefetched: _native.Prefetched
    is_trainable: bool


class Stepper:
    """Runs a module's passes, and pairs each forward pass with its prefetch."""

    def __init__(self, core: Core, warns_of_skips: bool = False) -> None:
        self.core, self.pending = core, Pending(core)
        # Whether the backward pass updates the rows. If not, it adds to the pending gradient.
        self.is_fused = not core.settings.is_nn
        # How many batches, and how many ids, have been given to the tables.
        self.batches = self.ids = 0
        # Whether the module was in `eval` mode at its last forward pass.
        self.is_evaluating = False
        self.loss_scale: _gradients.LossScale = None
        self.forward_context = _gradients.ForwardContext()
        self._warns_of_skips = warns_of_skips
        self._has_keys = any(table.keys for table in core.settings.tables)
        self._queue = Queue()
        self._late_check = _overwritten_ids.LateCheck(core)

    def note_context(self, module: torch.nn.Module, casts_to_float16: bool) -> None:
        """Records what the next forward pass runs under."""
        self.is_evaluating = not module.training
        # Activation checkpointing repeats the forward pass during the backward pass, outside the original context. So the
        # first pass's context is kept.
        if torch._C._current_graph_task_id() == -1:
            is_sharded = "_is_fsdp_managed_module" in vars(module) and count_ranks() > 1
            found = self.pending.is_replicated, is_sharded, casts_to_float16, _gradients.scaled_losses()
            self.forward_context = _gradients.ForwardContext(*found)

    def prefetch(self, batch: Batch, is_trainable: bool) -> None:
        self._queue.check_room()
        self._late_check.check()
        # The ids are copied first, so that the native prefetch orders the copy before the forward pass on any stream.
        contents = _overwritten_ids.contents(batch)
        self._queue.add(batch, *self.begin(batch, is_trainable), contents)

    def begin(self, batch: Batch, is_trainable: bool) -> Begun:
        prefetched = self.core.steps.prefetch(batch, is_trainable)
        self._count(batch)
        return Begun(prefetched, is_trainable)

    def forward(
        self, batch: Batch, shape: tuple[int, ...], dtype: torch.dtype, is_trainable: bool, begun: Begun | None = None
    ) -> tuple[Tensor, Handle]:
        self._late_check.check()
        # Even a prefetch that cannot be used is held until the end, so that its rows stay on the device for the new lookup.
        waiting, is_overwritten = self._queue.take(batch), None
        prefetched: _native.Prefetched | None
        if self._has_keys:
            # What a new key reads depends on whether its batch can be trained.
            begun = begun if begun and begun.is_trainable == is_trainable else None
        if begun and not begun.prefetched.is_spent:
            output = self.core.steps.forward(begun.prefetched, batch.indices, shape, dtype)
            prefetched = begun.prefetched if begun.is_trainable else None
        elif (
            waiting
            and waiting.serves(batch, is_trainable, self._has_keys)
            and not _is_known_to_be_overwritten(waiting, batch)
        ):
            prefetched = waiting.prefetched
            output = self.core.steps.forward(prefetched, batch.indices, shape, dtype)
            if _is_compared_late(batch):
                is_overwritten = self._late_check.compare(keep_for_stream(waiting.contents), batch)
        else:
            output, prefetched = self.core.steps.lookup(batch, is_trainable, self.is_evaluating, shape, dtype)
            self._count(batch)
        if self._warns_of_skips:
            self.report()
        return output, Handle(prefetched, is_overwritten, self.forward_context)

    def backward(self, handle: Handle, batch: Batch, gradient: Tensor, trains: bool, weighs: bool) -> Tensor | None:
        """Passes the gradient on to the rows if it `trains`. Returns that of the per-sample weights if it `weighs`."""
        if trains:
            self._check_may_train(handle.context)
        # The handle is spent if a retained graph has already run backward, or a load has replaced the rows since.
        prefetched, by_weight = handle.prefetched, None
        if prefetched is None or prefetched.is_spent:
            prefetched = self.begin(batch, True).prefetched
        if weighs and batch.weights is not None:
            by_weight = self.core.steps.weights_gradient(prefetched, gradient, batch.indices.numel()).view(
                batch.weights.shape
            )
        if not trains:
            prefetched.spend()
            return by_weight
        if (padding_id := self.core.settings.padding_id) is not None and self.core.settings.pooling == "none":
            gradient = gradient.masked_fill((batch.indices == padding_id).unsqueeze(-1), 0)
        if handle.is_overwritten is not None:
            # The tables refuse a NaN gradient, so the rows of the old ids stay as they are.
            gradient = gradient.masked_fill(keep_for_stream(handle.is_overwritten), math.nan)
        if self.is_fused:
            unscaled = None if self.loss_scale is None else _gradients.unscaled(gradient, self.loss_scale, self)
            self.core.note_step()
            self.core.steps.backward(prefetched, gradient if unscaled is None else unscaled, True, unscaled is not None)
        else:
            # A `GradScaler` reaches a pending gradient through its optimizer.
            scale = self.loss_scale if isinstance(self.loss_scale, float) else 1
            gradient = gradient if scale == 1 else gradient.float() / scale
            self.pending.add(prefetched, batch, gradient, scale != 1, handle.context.is_replicated)
        return by_weight

    def _check_may_train(self, context: _gradients.ForwardContext) -> None:
        context.check_sharding()
        if self.is_fused:
            if context.is_replicated and self.pending.replicas:
                raise RuntimeError(self.pending.replicas.refusal())
            context.check_scale(self.loss_scale)
        elif not self.pending.has_optimizer:
            raise RuntimeError(_NO_OPTIMIZER)

    def report_after(self, work: Callable[[], None]) -> None:
        """Runs `work`, which waits for the device, and then calls `report`, even if `work` raised."""
        try:
            work()
        finally:
            self.report()

    def report(self) -> None:
        """Raises for overwritten ids, and warns of skipped ids, that the device has found so far. It does not wait."""
        self._late_check.check()
        if self._warns_of_skips and (skipped := self.core.tables.take_skip_warning()):
            warnings.warn(skipped, RuntimeWarning, stacklevel=2)

    def _count(self, batch: Batch) -> None:
        self.batches += 1
        self.ids += batch.indices.numel()


def _is_compared_late(batch: Batch) -> bool:
    return batch.indices.is_cuda


def _is_known_to_be_overwritten(waiting: Waiting, batch: Batch) -> bool:
    return not _is_compared_late(batch) and not waiting.contents.equal(_overwritten_ids.contents(batch))


def will_accumulate(anchor_node: Any) -> bool:
    """Whether this pass trains. It does not under `torch.autograd.grad`, or if `backward(inputs=...)` omits the anchor."""
    try:
        return bool(torch._C._will_engine_execute_node(anchor_node))
    except RuntimeError:
        # PyTorch raises when the anchor is among the inputs of `torch.autograd.grad`.
        return False


class Lookup(NamedTuple):
    """A forward pass that may have a backward pass."""

    stepper: Stepper
    batch: Batch
    shape: tuple[int, ...]
    dtype: torch.dtype
    begun: Begun | None


class Step(torch.autograd.Function):
    """A lookup in eager mode.

    `anchor` is the module's empty parameter, and stands for the rows. They are trained whenever autograd would give it a
    `grad`, though it gets none.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weights: Tensor | None, lookup: Lookup) -> Tensor:
        ctx.stepper, batch, shape, dtype, begun = lookup
        output, ctx.handle = lookup.stepper.forward(batch, shape, dtype, True, begun)
        ctx.samples = batch.samples
        ctx.save_for_backward(batch.indices, batch.offsets, weights)
        return output

    @staticmethod
    @uncompiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, None]:
        # `once_differentiable` matters only under `create_graph=True`, so the usual case skips its overhead.
        return None, (_guarded_backward if torch.is_grad_enabled() else _backward)(ctx, gradient), None


def _backward(ctx: Any, gradient: Tensor) -> Tensor | None:
    trains, weighs = ctx.needs_input_grad[:2]
    trains = trains and will_accumulate(ctx.next_functions[0][0])
    by_weight: Tensor | None = ctx.stepper.backward(
        ctx.handle, Batch(ctx.samples, *ctx.saved_tensors), gradient, trains, weighs
    )
    return by_weight


_guarded_backward: Callable[[Any, Tensor], Tensor | None] = once_differentiable(_backward)
