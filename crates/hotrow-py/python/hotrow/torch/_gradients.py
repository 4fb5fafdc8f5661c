"""An update that is fused into the backward pass sees gradients before PyTorch has unscaled or averaged them."""

import math
import numbers
import weakref
from typing import TypeAlias

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

LossScale: TypeAlias = GradScaler | float | None

_UNKNOWN_SCALE = (
    "the tables are training under float16 autocast, and would apply the gradients with any loss scale still in them; "
    "call `set_loss_scale` with the GradScaler, or with the scale, which is 1 if there is none"
)
_REPLICAS = (
    "DistributedDataParallel does not average the gradients of hotrow's tables, so each rank's copy would drift apart; "
    "freeze them with `requires_grad_(False)`, or shard them. If each rank already has its own, keep them outside the "
    "wrapped model, or add {name!r} to its `_ddp_params_and_buffers_to_ignore` before wrapping it"
)
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
# For each wrapper of several ranks, the names of the parameters that it takes for replicas, by their identities.
_replicated: weakref.WeakKeyDictionary[DistributedDataParallel, dict[int, str]] = weakref.WeakKeyDictionary()


def checked_scale(scale: LossScale) -> LossScale:
    if scale is None or isinstance(scale, GradScaler):
        return scale
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"the loss scale is {scale!r}, and must be a GradScaler or a number")
    if not 0 < float(scale) < math.inf:
        raise ValueError(f"the loss scale is {scale}, and must be above 0 and finite")
    return float(scale)


def why_untrainable(anchor: Tensor, scale: LossScale) -> str | None:
    """Why the backward pass of the forward pass that is now running would train the rows wrongly, if it would."""
    if (wrapper := DistributedDataParallel._active_ddp_module) is not None:
        if wrapper not in _replicated:
            named = wrapper.module.named_parameters() if wrapper.process_group.size() > 1 else ()
            _replicated[wrapper] = {id(each): name for name, each in named if name not in wrapper.parameters_to_ignore}
        if name := _replicated[wrapper].get(id(anchor)):
            return _REPLICAS.format(name=name)
    if scale is None and _is_any_autocast_enabled() and any(map(_casts_to_float16, ("cpu", "cuda"))):
        return _UNKNOWN_SCALE
    return None


def _casts_to_float16(device_type: str) -> bool:
    return torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) == torch.float16


def unscaled(gradient: Tensor, scale: GradScaler | float, owner: object) -> Tensor | None:
    """A copy without the scale, or nothing if there is none. A scaler hears of an overflow as of an optimizer's."""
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
