"""Giving a module's tables another device, precision or kind of optimizer, each of which changes how rows are stored."""

import os
import tempfile
from dataclasses import replace

import torch

from hotrow import _native
from hotrow.torch import _placement, _state
from hotrow.torch._core import Core
from hotrow.torch._rows import parts_of, pieces_of
from hotrow.torch._settings import MOMENTS, LoadSettings, OptimizerSettings, Settings


def rebuild(core: Core, device: torch.device, backend: str, settings: Settings, keeps_state: bool = True) -> None:
    """Moves the weights, and the optimizer's state if it `keeps_state`, to new tables. A failure loses nothing."""
    core.check_is_not_closed()
    if not core.is_open or (core.is_as_built and settings.precision == core.settings.precision):
        core.take_over(Core(device, backend, settings))
    elif settings.store is not None:
        if settings.precision != core.settings.precision:
            raise NotImplementedError("hotrow does not support changing the dtype of a table that is in a `storage_dir`")
        _reopen_store(core, device, backend, settings)
    else:
        if _fits_only_alone(core, device, settings):
            on_host = replace(_placement.placed(core.settings, "host"), chooses_placement=False, cache_bytes=0)
            _copy(core, Core(core.device, core.backend, on_host), keeps_state)
        _copy(core, Core(device, backend, settings), keeps_state)


def _fits_only_alone(core: Core, device: torch.device, settings: Settings) -> bool:
    """Whether a table would have to leave its GPU only because its old copy is still there."""
    if not settings.chooses_placement or device != core.device or (free := _placement.free_bytes(device)) is None:
        return False
    return not _placement.fits(settings, free) and _placement.fits(settings, free + core.tables.memory_use()[0])


def _copy(old: Core, new: Core, keeps_state: bool) -> None:
    scalars = _state.Scalars(*_native.scalars(old.tables))
    new.set_settings(replace(new.settings, seed=scalars.seed))
    for table in old.by_name:
        for source, target in zip(parts_of(old, table)[: None if keeps_state else 1], parts_of(new, table)):
            for rows in pieces_of(source):
                target.write(rows, source.read(rows))
    _state.copy_keyed(old, new, keeps_state)
    if keeps_state:
        new.tables.set_steps(scalars.steps)
    old.take_over(new)
    old.changes += 1


def _reopen_store(core: Core, device: torch.device, backend: str, settings: Settings) -> None:
    before = Core(core.device, core.backend, core.settings)
    core.close()
    try:
        core.take_over(_opened(Core(device, backend, settings)))
    except BaseException:
        core.take_over(before)
        raise


def _opened(core: Core) -> Core:
    core.tables.wait()
    return core


def change_optimizer(core: Core, optimizer: OptimizerSettings, starts_afresh: bool) -> None:
    """Makes room for the state of `optimizer`. State of its kind is kept if it is in a store, or unless `starts_afresh`."""
    core.check_is_not_closed()
    settings = replace(core.settings, optimizer=optimizer, takes_stored_optimizer=False)
    name = core.settings.optimizer.name
    if settings.store is not None and not core.is_open:
        name = _native.stored_optimizer(settings.store) or optimizer.name
    if MOMENTS[name] == MOMENTS[optimizer.name] and (settings.store is not None or not starts_afresh or not MOMENTS[name]):
        core.set_settings(settings)
    elif settings.store is None:
        rebuild(core, core.device, core.backend, settings, keeps_state=False)
    elif MOMENTS[name]:
        raise ValueError(f"the store at {core.folder} has the state of another optimizer, {name.upper()}, and would lose it")
    else:
        _give_state_to_store(core, settings)


def _give_state_to_store(core: Core, settings: Settings) -> None:
    """Rewrites a store whose rows have no state. Its last flush stays until the new one is whole."""
    core.flush()
    before = Core(core.device, core.backend, core.settings)
    with tempfile.TemporaryDirectory(dir=core.folder) as folder:
        _native.save_as(core.tables, weights := os.path.join(folder, "weights"), with_state=False, is_private=True)
        core.close()
        new = Core(core.device, core.backend, replace(settings, overwrites_store=True))
        try:
            new.tables.load(weights, LoadSettings())
            new.flush()
        except BaseException:
            new.discard()
            core.take_over(before)
            raise
    new.set_settings(replace(new.settings, overwrites_store=False))
    core.take_over(new)
