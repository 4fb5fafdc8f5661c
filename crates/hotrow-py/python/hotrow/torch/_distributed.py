"""Saving and loading a module's state with `torch.distributed.checkpoint`.

That package has no hook for a tensor that takes its shape from the checkpoint, as a disk table's list of rows does. Nor has
it one for state that is neither a parameter nor a buffer. So this module recognizes some of its calls by the caller's frame.
"""

import traceback
import weakref
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hotrow.torch import _state
from hotrow.torch._core import Core

if TYPE_CHECKING:
    from hotrow.torch._tied import StateTensor, Tie


def _is_in(frame: FrameType, module: str, function: str) -> bool:
    return frame.f_code.co_name == function and frame.f_globals.get("__name__") == f"torch.distributed.checkpoint.{module}"


def lists_model_state(caller: FrameType) -> bool:
    """Whether `caller` is listing buffers for `set_model_state_dict` or its like, which drops any key that is not listed."""
    # A PyTorch release without `dsd_fqn_modifiers` would look our keys up as attributes, and fail.
    return _is_in(caller, "state_dict", "recurse") and "dsd_fqn_modifiers" in caller.f_locals


def metadata_being_loaded() -> object:
    """The checkpoint's metadata, if the caller is planning a load. Each load reads its own copy."""
    planning = (
        frame
        for frame, _ in traceback.walk_stack(None)
        if _is_in(frame, "default_planner", "create_default_local_load_plan")
    )
    return next((frame.f_locals["metadata"] for frame in planning), None)


class AnyKey:
    """Has every attribute. `get_model_state_dict` looks up each dotted part of a key as one, and ours lead here."""

    def __getattr__(self, name: str) -> "AnyKey":
        if name == "_fqn_modifiers" or name.startswith("__"):
            raise AttributeError(name)
        return self


def write_items(key: str, tensor: Tensor) -> list[Any]:
    """Plans the save of a state's tensor as usual, with a check that ranks do not save different ones under one key."""
    # Imported late, because importing `torch.distributed.checkpoint` takes a second.
    from hotrow.torch import _rank_checksums

    return [_rank_checksums.write_item(key, tensor)]


class Load:
    """Gathers what one `torch.distributed.checkpoint.load` reads into a state's tensors, and loads it all at once."""

    def __init__(self, core: Core) -> None:
        self._core = weakref.ref(core)
        self._optional_keys = set(_state.optional_keys(core.settings))
        self._metadata: object = None
        self._tensors: weakref.WeakValueDictionary[str, StateTensor] = weakref.WeakValueDictionary()
        self._awaited_elements: dict[str, int] = {}
        # The optional keys that the checkpoint lacks.
        self._absent: set[str] = set()

    def notice_set_up(self, caller: FrameType) -> None:
        """Starts a load if `caller` is the planner's set-up.

        The planner asks each tensor for its device before it compares keys and shapes, so the shapes can still be changed.
        """
        if not _is_in(caller, "planner_helpers", "tensor_func"):
            return
        frame = caller.f_back
        while frame and not _is_in(frame, "default_planner", "set_up_planner"):
            frame = frame.f_back
        if frame and (metadata := frame.f_locals["metadata"]) is not None and metadata is not self._metadata:
            from torch.distributed.checkpoint._nested_dict import flatten_state_dict

            self._start(metadata, flatten_state_dict(frame.f_locals["state_dict"])[0])

    def _start(self, metadata: Any, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.metadata import TensorProperties, TensorStorageMetadata

        self._metadata, self._awaited_elements, self._absent = metadata, {}, set()
        self._tensors.clear()
        saved = metadata.state_dict_metadata
        for name, tensor in state.items():
            tie = getattr(tensor, "tie", None)
            if tie is None or tie.load is not self:
                continue
            if name in saved:
                _fit(tensor, name, saved[name].size)
            elif tie.key in self._optional_keys:
                self._absent.add(tie.key)
                # With no chunks, the planner neither misses it nor reads it.
                saved[name] = TensorStorageMetadata(TensorProperties(), tensor.shape, [])

    def expect(self, tensor: "StateTensor") -> list[Any]:
        """Notes that `tensor` will be read, and returns its one chunk. Every tensor is planned before any is read."""
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        self._tensors[tensor.tie.key] = tensor
        if tensor.tie.key not in self._absent and tensor.numel():
            self._awaited_elements[tensor.tie.key] = tensor.numel()
        return [ChunkStorageMetadata(torch.Size([0] * tensor.dim()), tensor.shape)]

    def awaits(self, tie: "Tie") -> bool:
        return tie.key in self._awaited_elements

    def receive(self, tie: "Tie", elements: int) -> None:
        tie.untie()
        self._awaited_elements[tie.key] -= elements
        if not self._awaited_elements[tie.key]:
            del self._awaited_elements[tie.key]
        if not self._awaited_elements and (core := self._core()):
            self._finish(core)

    def _finish(self, core: Core) -> None:
        tensors = dict(self._tensors)
        values = {key: tensor.tie.values for key, tensor in tensors.items() if key not in self._absent}
        scalars = _state.write(core, values)
        core.note_load()
        # `load_state_dict` of this state often follows, so the state must hold what the tables now hold.
        for key, scalar in scalars.tensors().items():
            if key in values:
                values[key].copy_(scalar)
        for key in self._absent & tensors.keys():
            table, _, name = key.rpartition(".")
            if name == "ids" and f"{table}.weight" in values:
                tensors[key].resize_for_load(torch.Size([core.by_name[table].rows]))
                torch.arange(core.by_name[table].rows, out=tensors[key].tie.values)
        for tensor in tensors.values():
            tensor.tie.mark_current()


def _fit(tensor: "StateTensor", name: str, saved: torch.Size) -> None:
    """Resizes a tensor of a disk or keyed table's listed rows to the checkpoint's shape. Any other mismatch is an error."""
    if saved == tensor.shape:
        return
    is_listed = (tensor.tie.companion or tensor.tie).key.endswith(".ids")
    if not is_listed or (len(saved), saved[1:]) != (tensor.dim(), tensor.shape[1:]):
        raise ValueError(f"`{name}` was saved with shape {list(saved)}, and the tables need {list(tensor.shape)}")
    tensor.resize_for_load(saved)
