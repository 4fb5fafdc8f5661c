"""Guards against training on a gradient that is still scaled, or that FSDP has not averaged over ranks.

An update that is fused into the backward pass runs before a `GradScaler` could divide its scale out.
"""

import functools
import math
import numbers
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from hotrow.torch._lending import uncompiled

LossScale: TypeAlias = GradScaler | float | None

_UNKNOWN_SCALE = (
    "the tables are training under float16 autocast or a GradScaler, and would apply the gradients with any loss scale "
    "still in them; give them an optimizer from `hotrow.torch.optim`, or call `set_loss_scale` with the GradScaler, or with "
    "the scale, which is 1 if there is none"
)
_FULLY_SHARDED = (
    "FSDP neither shards hotrow's tables nor averages their gradients, so each rank's copy would drift apart; freeze "
    "them with `requires_grad_(False)`. If each rank has its own, keep them outside the sharded model, or have it ignore them"
)
_scaled_losses = 0
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def checked_scale(scale: LossScale) -> LossScale:
    if scale is None or isinstance(scale, GradScaler):
        return scale
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"the loss scale is {scale!r}, and must be a GradScaler or a number")
    if not 0 < float(scale) < math.inf:
        raise ValueError(f"the loss scale is {scale}, and must be above 0 and finite")
    return float(scale)


class ForwardContext(NamedTuple):
    """What a forward pass ran under (replication, float16 autocast, loss scalers), for its backward pass to check."""

    is_replicated: bool = False
    is_fully_sharded: bool = False
    casts_to_float16: bool = False
    scaled_losses: int = 0

    def check_sharding(self) -> None:
        if self.is_fully_sharded:
            raise RuntimeError(_FULLY_SHARDED)

    def check_scale(self, scale: LossScale) -> None:
        if scale is None and (self.casts_to_float16 or self.scaled_losses != _scaled_losses):
            raise RuntimeError(_UNKNOWN_SCALE)


def scaled_losses() -> int:
    """How many losses any `GradScaler` has scaled."""
    return _scaled_losses


def casts_to_float16() -> bool:
    return _is_any_autocast_enabled() and any(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16 for kind in ("cpu", "cuda")
    )


def unscaled(gradient: Tensor, scale: GradScaler | float, owner: object) -> Tensor | None:
    """Returns a copy of `gradient` with the scale divided out, or `None` if there is no scale.

    An overflow is reported to a `GradScaler` as if `owner` were one of its optimizers.
    """
    if not isinstance(scale, GradScaler):
        return None if scale == 1 else gradient.float() / scale
    # `get_scale` would wait for the GPU.
    if not scale.is_enabled() or (factor := scale._get_scale_async()) is None:
        return None
    copy = gradient.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    overflows = scale._per_optimizer_states[id(owner)]["found_inf_per_device"]
    if copy.device not in overflows:
        overflows[copy.device] = torch.zeros((), dtype=torch.float32, device=copy.device)
    torch._amp_foreach_non_finite_check_and_unscale_([copy], overflows[copy.device], factor.reciprocal().to(copy.device))
    return copy


@uncompiled
def _count_scaled_loss(scaler: GradScaler) -> None:
    global _scaled_losses
    _scaled_losses += scaler.is_enabled()


def _notice_scaled_losses() -> None:
    """Wraps `GradScaler.scale` to count its calls.

    A gradient does not show that it was scaled, and the lookup may be outside any float16 autocast.
    """
    scale = GradScaler.scale

    @functools.wraps(scale)
    def counted(scaler: GradScaler, outputs: Any) -> Any:
        _count_scaled_loss(scaler)
        return scale(scaler, outputs)

    GradScaler.scale = counted  # type: ignore[method-assign, assignment]


_notice_scaled_losses()
