"""Keeping the copies of a module's tables equal on the ranks of a `DistributedDataParallel`, bit for bit.

They start from the first rank's rows. In each step, every rank applies all the ranks' batches, in the order of the ranks.
"""

import math
import os
import tempfile
import weakref
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hotrow import _native
from hotrow.torch._batch import Batch
from hotrow.torch._core import Core
from hotrow.torch._lending import ALIGNMENT
from hotrow.torch._rows import parts_of, pieces_of
from hotrow.torch._settings import LoadSettings
from hotrow.torch._state import Scalars

_FILE_PIECE_BYTES = 64 << 20
_FUSED = (
    "DistributedDataParallel does not average the gradients of tables that update in the backward pass, so each rank's copy "
    "would drift apart; give them an optimizer from `hotrow.torch.optim`, freeze them with `requires_grad_(False)`, or shard "
    "them. If each rank already has its own, keep them outside the wrapped model, or add {name!r} to its "
    "`_ddp_params_and_buffers_to_ignore` before wrapping it"
)


class Contribution(NamedTuple):
    """One backward pass of one rank."""

    batch: Batch
    gradient: Tensor
    may_overflow: bool

    @classmethod
    def of(cls, batch: Batch, gradient: Tensor, may_overflow: bool, device: torch.device) -> "Contribution":
        """Copies the tensors, since the caller may refill its own before the step."""
        ids, offsets, weights, copy = (
            each if each is None else each.detach().to(device, memory_format=torch.contiguous_format, copy=True)
            for each in (*batch[1:], gradient)
        )
        return cls(Batch(batch.samples, ids, offsets, weights), copy, may_overflow)  # type: ignore[arg-type]

    def tensors(self) -> list[Tensor | None]:
        return [*self.batch[1:], self.gradient]

    def outline(self) -> "Outline":
        layouts = [None if each is None else (tuple(each.shape), each.dtype) for each in self.tensors()]
        return Outline(self.batch.samples, self.may_overflow, layouts)


class Outline(NamedTuple):
    """A `Contribution` without the values of its tensors."""

    samples: int | list[int]
    may_overflow: bool
    layouts: list[tuple[tuple[int, ...], torch.dtype] | None]


def _room(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT


def _laid_out(outlines: list[Outline], message: Tensor) -> list[Contribution]:
    """The contributions whose tensors lie end to end in the bytes of `message`, as views of it."""
    contributions, start = [], 0
    for samples, may_overflow, layouts in outlines:
        tensors: list[Any] = []
        for layout in layouts:
            end = start + (_room(*layout) if layout else 0)
            tensors.append(layout and message[start:end].view(layout[1])[: math.prod(layout[0])].view(layout[0]))
            start = end
        contributions.append(Contribution(Batch(samples, *tensors[:3]), tensors[3], may_overflow))
    return contributions


class Replicas:
    """The ranks that have a copy of one module. Each method is a collective."""

    def __init__(self, wrapper: DistributedDataParallel, parameter_name: str) -> None:
        self._wrapper, self._parameter_name = weakref.ref(wrapper), parameter_name
        # A module that kept the group would keep its threads running after `destroy_process_group`.
        self._weak_group = weakref.ref(wrapper.process_group)

    @property
    def _group(self) -> Any:
        if (group := self._weak_group()) is None:
            raise RuntimeError("the process group of these tables' replicas has been destroyed")
        return group

    @property
    def are_alive(self) -> bool:
        return self._wrapper() is not None

    def refusal(self) -> str:
        return _FUSED.format(name=self._parameter_name)

    def _from_all(self, value: object, device: torch.device) -> list[Any]:
        values: list[Any] = [None] * self._group.size()
        # NCCL sends objects through the current GPU.
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            dist.all_gather_object(values, value, self._group)
        return values

    def exchange(self, own: list[Contribution], device: torch.device) -> list[Contribution]:
        """Every rank's contributions, with their gradients divided by the number of ranks."""
        outlines = self._from_all([each.outline() for each in own], device)
        if not any(outlines):
            return []
        size = max(sum(_room(*layout) for each in of_rank for layout in each.layouts if layout) for of_rank in outlines)
        message = torch.zeros(max(size, 1), dtype=torch.uint8, device=device)
        for source, target in zip(own, _laid_out(outlines[self._group.rank()], message)):
            for tensor, room in zip(source.tensors(), target.tensors()):
                if tensor is not None and room is not None:
                    room.copy_(tensor)
        messages = [torch.empty_like(message) for _ in outlines]
        dist.all_gather(messages, message, self._group)
        everyone = (each for of_rank, sent in zip(outlines, messages) for each in _laid_out(of_rank, sent))
        return [each._replace(gradient=each.gradient.float().div_(len(outlines))) for each in everyone]

    def equalize(self, core: Core) -> None:
        """Gives every rank the first rank's seed, rows and optimizer state."""
        settings, is_first = core.settings, self._group.rank() == 0
        shapes = (
            [(table.rows, table.width, table.keys) for table in settings.tables],
            settings.precision,
            settings.store is None,
        )
        if len({repr(each) for each in self._from_all(shapes, core.device)}) > 1:
            raise ValueError("the ranks of DistributedDataParallel have tables of different shapes, dtypes or storage")
        if settings.store is not None:
            self._check_first_is_latest(core)
            self._send_checkpoint(core, is_first)
            return
        scalars = Scalars(*_native.scalars(core.tables)) if core.is_open else None
        seed = scalars.seed if scalars else settings.drawn_seed if settings.seed is None else settings.seed
        own = seed, scalars.steps if scalars else 0, settings.initial_bound, core.is_as_built
        seed, steps, initial_bound, is_as_built = self._from_all(own, core.device)[0]
        if not is_first:
            core.take_over(Core(core.device, core.backend, replace(settings, seed=seed, initial_bound=initial_bound)))
        if is_as_built:
            return
        if any(table.keys for table in settings.tables):
            self._send_checkpoint(core, is_first)
            return
        core.tables.set_steps(steps)
        for part in (part for table in core.by_name for part in parts_of(core, table)):
            for rows in pieces_of(part):
                values = part.read(rows) if is_first else torch.empty(len(rows), *part.shape[1:], dtype=part.dtype)
                self._broadcast(values := values.to(core.device))
                if not is_first:
                    part.write(rows, values)

    def _broadcast(self, tensor: Tensor) -> None:
        dist.broadcast(tensor.flatten().view(torch.uint8), dist.get_global_rank(self._group, 0), self._group)

    def _check_first_is_latest(self, core: Core) -> None:
        core.tables.wait()
        progress = self._from_all((_native.scalars(core.tables)[1], core.is_resumed), core.device)
        if (latest := progress.index(max(progress))) != 0:
            raise ValueError(
                f"the first rank's rows, at step {progress[0][0]}, would replace the store of rank {latest}, at step "
                f"{progress[latest][0]}; copy that store to the first rank, or delete it"
            )

    def _send_checkpoint(self, core: Core, is_first: bool) -> None:
        """A checkpoint has keys, and only the written rows of a disk table. It goes from file to file in bounded memory."""
        with tempfile.TemporaryDirectory(dir=core.folder or None) as folder:
            path = os.path.join(folder, "checkpoint")
            if is_first:
                _native.save_as(core.tables, path, with_state=True, is_private=True)
            size = self._from_all(os.path.getsize(path) if is_first else 0, core.device)[0]
            with open(path, "rb" if is_first else "wb") as file:
                for start in range(0, size, _FILE_PIECE_BYTES):
                    piece = bytearray(min(_FILE_PIECE_BYTES, size - start))
                    if is_first:
                        file.readinto(piece)  # type: ignore[attr-defined]
                    values = torch.frombuffer(piece, dtype=torch.uint8)
                    self._broadcast(sent := values.to(core.device))
                    if not is_first:
                        values.copy_(sent)
                        file.write(piece)
            if not is_first:
                core.tables.load(path, LoadSettings())
                core.note_load()
