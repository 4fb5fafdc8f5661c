"""A module's pending gradient: what its backward passes have left for an optimizer of `hotrow.torch.optim`."""

import weakref

import torch
from torch import Tensor

from hotrow import _native
from hotrow.torch import _gradients
from hotrow.torch._batch import Batch
from hotrow.torch._core import Core
from hotrow.torch._replicas import Contribution, Replicas
from hotrow.torch._settings import OptimizerSettings


class Pending:
    """The native tables hold the gradient. Among replicas, a rank's own batches wait here until all ranks exchange them."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._optimizer: weakref.ref[torch.optim.Optimizer] | None = None
        self.replicas: Replicas | None = None
        self._reset()

    def _reset(self) -> None:
        self._has_parts = False
        self._unsent: list[Contribution] = []
        # A rank that had no batch must join the exchange too. So there is one in each step, and one more after any batch.
        self._has_exchanged = False
        self._factor: Tensor | None = None
        self._scaled_losses = _gradients.scaled_losses()

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        return None if self._optimizer is None else self._optimizer()

    @property
    def has_optimizer(self) -> bool:
        return self.optimizer is not None

    @property
    def has_ever_had_optimizer(self) -> bool:
        return self._optimizer is not None

    @property
    def is_empty(self) -> bool:
        """Whether this rank has nothing pending. Other ranks may."""
        return not (self._has_parts or self._unsent)

    def give_to(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._reset()

    @property
    def is_replicated(self) -> bool:
        return self.replicas is not None and self.replicas.are_alive

    def add(
        self, prefetched: _native.Prefetched, batch: Batch, gradient: Tensor, may_overflow: bool, is_shared: bool
    ) -> None:
        """Adds a backward pass. One that `is_shared` is for all the replicas."""
        may_overflow = may_overflow or self._scaled_losses != _gradients.scaled_losses()
        if self._factor is not None:
            self._apply_factor()
        if is_shared:
            self._unsent.append(Contribution.of(batch, gradient, may_overflow, self._core.device))
            self._has_exchanged = False
            prefetched.spend()
        else:
            self._has_parts = True
            self._core.steps.backward(prefetched, gradient, False, may_overflow)

    def gather(self) -> bool:
        """Brings in the batches of all the replicas, and returns whether there is a gradient."""
        if self.replicas is not None and not self._has_exchanged and (self._unsent or self.is_replicated):
            contributions = self.replicas.exchange(self._unsent, self._core.device)
            self._unsent, self._has_exchanged = [], True
            self._has_parts |= bool(contributions)
            _accumulate_all(self._core, contributions)
        return self._has_parts

    def factor(self, like: Tensor) -> Tensor | None:
        """A tensor that stands for the gradient: 1, or infinite if that has overflowed. Scaling it scales the gradient."""
        if self._factor is None and self.gather():
            self._factor = self._core.steps.gradient_norm(like, False).add_(1).view(1)
        return self._factor

    def norm(self, like: Tensor) -> Tensor | None:
        if not self.gather():
            return None
        self._apply_factor()
        return self._core.steps.gradient_norm(like, True)

    def scale(self, factor: Tensor) -> None:
        """Multiplies the gradient by a number on any device. If that is not finite, the update is skipped."""
        factor = factor.to(self._core.device, torch.float32)
        self._factor = factor if self._factor is None else self._factor * factor

    def _apply_factor(self) -> None:
        if self._factor is not None:
            self._core.steps.scale_gradient(self._factor)
            self._factor = None

    def update(self, like: Tensor, settings: OptimizerSettings, maximizes: bool, factor: Tensor | None) -> None:
        """Applies the gradient times `factor`, and clears it. If it raises, the gradient is as it was."""
        if self.gather():
            if factor is not None:
                self.scale(factor)
            try:
                self._apply_factor()
                self._core.note_step()
                self._core.steps.update(like, settings, maximizes)
            except Exception:
                if factor is not None:
                    self.scale(factor.reciprocal())
                raise
        self._reset()

    def discard(self) -> None:
        if self._has_parts and self._core.is_open:
            self._core.steps.discard_gradient()
        self._reset()


def _accumulate_all(core: Core, contributions: list[Contribution]) -> None:
    """Adds every batch, and then raises the first error. Ranks may hear of a bad batch at different calls, and stay equal."""
    errors = []
    for batch, gradient, may_overflow in contributions:
        try:
            core.steps.accumulate_batch(batch, gradient, may_overflow)
        except ValueError as error:
            errors.append(error)
    if errors:
        raise errors[0]
