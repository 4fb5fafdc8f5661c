"""A state under `torch.distributed.checkpoint`.

That package has no hook for a tensor whose shape is the checkpoint's to say, as with the rows that a disk table lists, nor
for state that is no parameter or buffer. So two of its calls are recognized by their caller.
"""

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
    """Whether it is `set_model_state_dict` or its like, which passes on only the keys of parameters and buffers."""
    # A release without that variable would not find our keys as attributes.
    return _is_in(caller, "state_dict", "recurse") and "dsd_fqn_modifiers" in caller.f_locals


class AnyKey:
    """`get_model_state_dict` walks the parts of each key as attributes, and is led here for ours."""

    def __getattr__(self, name: str) -> "AnyKey":
        if name == "_fqn_modifiers" or name.startswith("__"):
            raise AttributeError(name)
        return self


def write_items(key: str, tensor: Tensor) -> list[Any]:
    """How a state's tensor is saved: as any other, but that ranks may not save different ones under one key."""
    # Importing the package takes a second.
    from hotrow.torch import _claims

    return [_claims.write_item(key, tensor)]


class Load:
    """Gathers what one `load` reads into a state's tensors, and gives it to the tables whole."""

    def __init__(self, core: Core) -> None:
        self._core = weakref.ref(core)
        self._optional_keys = set(_state.optional_keys(core.settings))
        self._metadata: object = None
        self._tensors: weakref.WeakValueDictionary[str, StateTensor] = weakref.WeakValueDictionary()
        self._awaited_elements: dict[str, int] = {}
        # The optional keys that the checkpoint lacks.
        self._absent: set[str] = set()

    def notice_set_up(self, caller: FrameType) -> None:
        """The planner asks each tensor for its device when it is set up, before it compares keys and shapes."""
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
        """Notes that it is going to be read, and returns its one chunk. All are planned before any is read."""
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        self._tensors[tensor.tie.key] = tensor
        if tensor.tie.key not in self._absent and tensor.numel():
            self._awaited_elements[tensor.tie.key] = tensor.numel()
        return [ChunkStorageMetadata(torch.Size([0] * tensor.dim()), tensor.shape)]

    def awaits(self, tie: "Tie") -> bool:
        return tie.key in self._awaited_elements

    def receive(self, tie: "Tie", elements: int) -> None:
        tie.cut()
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
        # The state must now say what the tables do, since `load_state_dict` often follows.
        for key, scalar in scalars.tensors().items():
            if key in values:
                values[key].copy_(scalar)
        for key in self._absent & tensors.keys():
            table, _, name = key.rpartition(".")
            if name == "ids" and f"{table}.weight" in values:
                tensors[key].resize_for_load(torch.Size([core.by_name[table].rows]))
                torch.arange(core.by_name[table].rows, out=tensors[key].tie.values)
        for tensor in tensors.values():
            tensor.tie.fasten()


def _fit(tensor: "StateTensor", name: str, saved: torch.Size) -> None:
    """Gives a tensor of listed rows as many as the checkpoint has."""
    if saved == tensor.shape:
        return
    is_listed = (tensor.tie.companion or tensor.tie).key.endswith(".ids")
    if not is_listed or (len(saved), saved[1:]) != (tensor.dim(), tensor.shape[1:]):
        raise ValueError(f"`{name}` was saved with shape {list(saved)}, and the tables need {list(tensor.shape)}")
    tensor.resize_for_load(saved)
