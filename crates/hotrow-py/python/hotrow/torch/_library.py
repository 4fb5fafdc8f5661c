"""The namespace `torch.ops.hotrow`."""

from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops import effects
from torch._ops import OpOverloadPacket

from hotrow._native import is_eager
from hotrow.torch._lending import uncompiled

LIBRARY = torch.library.Library("hotrow", "DEF")

# A CUDA graph cannot capture the events and pooled memory behind a call. Older PyTorch releases lack `cudagraph_unsafe`.
_TAGS = tuple(getattr(torch.Tag, name) for name in ("pt2_compliant_tag", "cudagraph_unsafe") if hasattr(torch.Tag, name))
# PyTorch 2.5 and 2.6 lack it.
_is_exporting = getattr(torch.compiler, "is_exporting", bool)


def define(name: str, schema: str, kernel: Callable[..., object], fake: Callable[..., object]) -> None:
    LIBRARY.define(name + schema, tags=_TAGS)
    LIBRARY.impl(name, uncompiled(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"hotrow::{name}", fake, lib=LIBRARY)


def keep_in_order(name: str) -> None:
    """Stops the compiler from dropping, merging or reordering an operator's calls."""
    effects._register_effectful_op(getattr(torch.ops.hotrow, name).default, effects._EffectType.ORDERED)


def refuse_export() -> None:
    """For an operator that knows an object by its number, which would mean nothing in another process."""
    if _is_exporting():
        raise NotImplementedError("of hotrow, only `torch.ops.hotrow` can be exported")


def bypass_dispatcher(name: str, kernel: Callable[..., object]) -> None:
    """Has `torch.ops.hotrow.NAME` call `kernel` directly, whenever nothing of PyTorch's would observe the call.

    The way through the dispatcher and back into Python takes as long as all the rest of a small call.
    """

    class Bypassing(OpOverloadPacket):
        def __call__(self, /, *arguments: Any, **named: Any) -> Any:
            return kernel(*arguments) if not named and is_eager(arguments) else self._op(*arguments, **named)

    getattr(torch.ops.hotrow, name).__class__ = Bypassing
