"""`Core`: a module's tables, which it shares with its autograd graphs, its optimizer and the views of its rows."""

import contextlib
import functools
import os
import sys
import uuid
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from hotrow import _native
from hotrow.torch import _ending, _placement
from hotrow.torch._devices import open_device
from hotrow.torch._settings import Settings


class Core:
    """The tables open at their first use, so that a later optimizer or device costs no second copy of them."""

    has_open_store = False
    # Whether the store already had the tables. `EmbeddingBags` leaves it unset.
    is_resumed = False
    earlier_failure: uuid.UUID | None = None

    def __init__(self, device: torch.device, backend: str, settings: Settings) -> None:
        self.device, self.backend = device, backend
        self.set_settings(settings)
        # A tensor from `state_dict` compares these counts to learn that the tables have changed since it was taken.
        # `changes` counts steps and loads, and `writes` counts the direct writes to each key of the state.
        self.changes = 0
        self.writes: Counter[str] = Counter()
        # PyTorch's own list of errors for the last `load_state_dict`. A module that loads after this one may add to it.
        self._load_errors: list[str] = []
        self._after_load: tuple[int, int] | None = None
        # For each overwrite of a view that stopped part way, a mask of the rows that it was to write.
        self.stopped_overwrites: dict[object, Tensor] = {}
        self.folder = "" if settings.store is None else os.path.abspath(settings.store)
        self._is_closed = False

    def set_settings(self, settings: Settings) -> None:
        self.settings, self.by_name = settings, {table.name: table for table in settings.tables}

    @functools.cached_property
    def tables(self) -> _native.Tables:
        self.check_is_not_closed()
        _ending.end_undecided()
        device = open_device(self.device, self.backend, must_work=True)
        tables, settings = _placement.build(device, self.device, self.backend, self.settings)
        self.set_settings(settings)
        if settings.store is not None:
            self.has_open_store = True
            _ending.watch(self)
        return tables

    @functools.cached_property
    def steps(self) -> _native.Steps:
        return _native.Steps(self.tables)

    @property
    def is_open(self) -> bool:
        return "tables" in vars(self)

    @property
    def is_as_built(self) -> bool:
        """Whether all the rows follow from the settings."""
        return self.settings.store is None and not self.changes and not self.writes

    @property
    def needs_flush(self) -> bool:
        """Whether the store has anything to flush."""
        return self.tables.needs_flush()

    @property
    def is_half_written(self) -> bool:
        return bool(self._load_errors) or self.tables.is_half_written()

    @property
    def is_as_loaded(self) -> bool:
        """Whether the last change was a load."""
        return self._after_load == (self.changes, self.writes.total())

    @contextlib.contextmanager
    def writing(self, label: str) -> Iterator[None]:
        """Makes the calls in the `with` block one write. If one of them raises, the tables stay marked as half-written."""
        self.tables.begin_write(label)
        yield
        self.tables.end_write(label)

    def note_step(self) -> None:
        """Records a training step. Training on after a failed `load_state_dict` counts as accepting what it loaded."""
        self.changes += 1
        self._load_errors = []

    def note_load(self, errors: list[str] | None = None) -> None:
        self.changes += 1
        self._load_errors = [] if errors is None else errors
        self._after_load = self.changes, self.writes.total()

    def flush(self) -> None:
        self.tables.flush()
        self._load_errors = []

    def revert(self) -> None:
        self.tables.revert()
        self.note_load()

    def take_over(self, other: "Core") -> None:
        """Frees the tables with no flush, and takes those of `other`, which is then of no further use."""
        if self.is_open:
            self.tables.discard()
        self.device, self.backend = other.device, other.backend
        self.set_settings(other.settings)
        for name in "tables", "steps":
            vars(self).pop(name, None)
        if other.is_open:
            self.tables = other.tables
        self.changes += bool(self.changes or self.writes)
        self.has_open_store, other.has_open_store, self._is_closed = other.has_open_store, False, False
        _ending.forget(other)
        (_ending.watch if self.has_open_store else _ending.forget)(self)

    def check_is_not_closed(self) -> None:
        if self._is_closed:
            raise ValueError("the tables are closed")

    def close(self) -> None:
        if self._load_errors and self.has_open_store:
            raise RuntimeError("`load_state_dict` raised after it had loaded these tables; `flush` or `revert` them first")
        try:
            if self.is_open:
                self.tables.close()
        finally:
            if not self.is_open or self.tables.is_closed():
                self.discard()

    def discard(self) -> None:
        if self.is_open:
            self.tables.discard()
        self.changes += 1
        self.has_open_store, self._is_closed = False, True
        _ending.forget(self)

    def __del__(self) -> None:
        if self.has_open_store:
            _ending.collect(self, sys._getframe().f_back)
