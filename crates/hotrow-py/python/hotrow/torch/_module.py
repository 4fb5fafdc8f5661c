"""`TableModule`: what every module with tables has, whichever library's interface it offers."""

import functools
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from typing_extensions import Self

from hotrow import _native
from hotrow.torch import _distributed, _ending, _rebuilding, _registry
from hotrow.torch._batch import Batch
from hotrow.torch._compiled import look_up_in_graph
from hotrow.torch._core import Core
from hotrow.torch._gradients import casts_to_float16
from hotrow.torch._lending import uncompiled
from hotrow.torch._replicas import Replicas
from hotrow.torch._settings import LoadSettings, OptimizerSettings, Settings
from hotrow.torch._stats import Stats, stats_from
from hotrow.torch._step import Begun, Lookup, Step, Stepper


@dataclass(frozen=True)
class MemoryUse:
    """The memory of a module's rows, cache and batch buffers. It leaves out tensors, and what the driver takes for itself."""

    device_bytes: int
    host_bytes: int


class TableModule(nn.Module):
    # An empty parameter that stands for the rows: it links them to autograd, and freezing it freezes them.
    placeholder_autograd_tensor: nn.Parameter
    _core: Core
    _stepper: Stepper
    _number: int
    _any_key = _distributed.AnyKey()

    def _start(self, core: Core, warns_of_skips: bool = False) -> None:
        self._core, self._stepper, self._number = core, Stepper(core, warns_of_skips), _registry.modules.register(self)

    @property
    def _tables(self) -> _native.Tables:
        return self._core.tables

    @property
    def _settings(self) -> Settings:
        return self._core.settings

    def _look_up(self, batch: Batch, shape: tuple[int, ...], dtype: torch.dtype, begun: Begun | None = None) -> Tensor:
        anchor, weights = self._parameters["placeholder_autograd_tensor"], batch.weights
        assert anchor is not None
        is_trainable = torch.is_grad_enabled() and (anchor.requires_grad or (weights is not None and weights.requires_grad))
        if torch.compiler.is_compiling():
            return look_up_in_graph(anchor, self._number, batch, shape, dtype, is_trainable)
        self._stepper.note_context(self, casts_to_float16())
        if not is_trainable:
            return self._stepper.forward(batch, shape, dtype, False, begun)[0]
        output: Tensor = Step.apply(anchor, weights, Lookup(self._stepper, batch, shape, dtype, begun))
        return output

    def _give_to(self, optimizer: torch.optim.Optimizer, settings: OptimizerSettings) -> None:
        """Has `optimizer` train the tables from now on."""
        stepper = self._stepper
        stepper.pending.discard()
        was_fused, had_optimizer = stepper.is_fused, stepper.pending.has_ever_had_optimizer
        _rebuilding.change_optimizer(self._core, settings, starts_afresh=self._settings.is_nn and had_optimizer)
        stepper.is_fused = False
        stepper.pending.give_to(optimizer)
        if was_fused and (replicas := stepper.pending.replicas) is not None and replicas.are_alive:
            replicas.equalize(self._core)

    def flush(self) -> None:
        """Waits, and writes changed cached rows back. With a `storage_dir`, all the tables are then durable on disk."""
        self._stepper.report_after(self._core.flush)

    def revert(self) -> None:
        """Waits, and takes all the tables back to the last flush. The module must have a `storage_dir`."""
        self._core.revert()

    def close(self) -> None:
        """Flushes, releases the `storage_dir`, and frees the tables' memory. If the flush fails, the tables stay open."""
        self._stepper.report_after(self._core.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Closes the tables. After an exception they are not flushed, so the store stays at its last flush."""
        if _ending.is_failure(error):
            self._core.discard()
        else:
            self.close()

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Writes the weights and the optimizer's state to a safetensors file, atomically and in bounded memory."""
        self._tables.save(path)

    def load_checkpoint(
        self,
        path: str | os.PathLike[str],
        *,
        skip_extra_tables: bool = False,
        keep_missing_tables: bool = False,
        rename: Mapping[str, str] | None = None,
        reset_optimizer: bool = False,
    ) -> None:
        """Replaces every row with those in a safetensors file.

        The file may come from `save_checkpoint`, or hold a `state_dict`, or hold only the tables' weights. A table may have
        more rows than a checkpoint's and another precision, and a frozen module takes it whatever its optimizer.

        - `skip_extra_tables`: leave out the file's further tables.
        - `keep_missing_tables`: leave the tables that the file lacks as they are.
        - `rename`: maps a table's name in the file to its name here.
        - `reset_optimizer`: take the weights alone, whatever the file's optimizer.
        """
        renamed, is_frozen = [*(rename or {}).items()], not self.placeholder_autograd_tensor.requires_grad
        if len({name for _, name in renamed}) < len(renamed):
            raise ValueError(f"`rename` is {rename!r}, and gives two tables one name")
        self._tables.load(path, LoadSettings(skip_extra_tables, keep_missing_tables, reset_optimizer, is_frozen, renamed))
        self._core.note_load()

    def save_changes(self, path: str | os.PathLike[str]) -> None:
        """Writes the rows that have changed, and the keys that have gone, since the last checkpoint or change file."""
        self._tables.save_changes(path)

    def load_changes(self, path: str | os.PathLike[str]) -> None:
        """Applies the change file that follows the last checkpoint or change file, wholly or not at all."""
        self._tables.load_changes(path)
        self._core.note_load()

    def stats(self) -> Stats:
        """Waits, and returns the tables' statistics. If any table is keyed, it visits every key."""
        return stats_from(self._tables.stats())

    def memory_use(self) -> MemoryUse:
        """Returns the memory that the tables hold now. PyTorch's own counts do not include it."""
        return MemoryUse(*self._tables.memory_use())

    def _prepare_state(self) -> None:
        """Flushes for a `state_dict`, which must not commit half a write, or a load that `revert` may be about to undo."""
        if self._core.needs_flush and not (self._core.is_half_written or self._core.is_as_loaded):
            self.flush()
        else:
            self._stepper.report_after(self._tables.wait)

    def _state_keys(self) -> list[str]:
        raise NotImplementedError

    def _fqn_modifiers(self) -> dict[str, str]:
        """For `torch.distributed.checkpoint`: the attribute under which each key's first part is found."""
        return self._first_parts

    @functools.cached_property
    def _first_parts(self) -> dict[str, str]:
        return {key.partition(".")[0]: "_any_key" for key in self._state_keys()}

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """There are none, but `set_model_state_dict` is given the state's keys as buffers, or it would drop them."""
        if recurse or not _distributed.lists_model_state(sys._getframe(1)):
            return super().named_buffers(prefix, recurse, remove_duplicate)
        self._non_persistent_buffers_set.add("placeholder_autograd_tensor")
        stand_ins: dict[str, Any] = {key: object() for key in self._state_keys()}
        return iter(stand_ins.items())

    def _attributes_to_copy(self) -> dict[str, Any]:
        if self._settings.store is not None:
            raise TypeError("tables with a `storage_dir` cannot be copied or pickled; use `state_dict`")
        attributes = super().__getstate__()
        return {name: value for name, value in attributes.items() if name not in ("_core", "_stepper", "_number")}


@uncompiled
def _notice_replicas(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Finds the tables of a model that `DistributedDataParallel` is wrapping, which calls nothing of theirs."""
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    modules = _registry.by_anchor() if parent.process_group.size() > 1 else {}
    for own_name, parameter in child.named_parameters():
        if id(parameter) in modules and own_name not in parent.parameters_to_ignore:
            stepper = modules[id(parameter)]._stepper
            stepper.pending.replicas = Replicas(parent, own_name)
            if not stepper.is_fused:
                stepper.pending.replicas.equalize(stepper.core)


@uncompiled
def _refuse_averaging(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """`AveragedModel` averages parameters, so its copy of a table would stay untrained."""
    if isinstance(parent, AveragedModel) and child is not None:
        tables = (module for module in child.modules() if isinstance(module, TableModule))
        if any(module.placeholder_autograd_tensor.requires_grad for module in tables):
            raise NotImplementedError(
                "hotrow does not support `AveragedModel` over tables that are being trained; average the dense modules "
                "alone, or the values of `state_dict()`"
            )


nn.modules.module.register_module_module_registration_hook(_notice_replicas)
nn.modules.module.register_module_module_registration_hook(_refuse_averaging)
