"""Keyed tables: the arguments that only they take, their keys and their counts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias

import torch
from torch import Tensor

from hotrow import _native
from hotrow.torch._core import Core
from hotrow.torch._settings import KeyRules, TableSettings, not_negative

# One value for all the keyed tables, or one for each table.
PerTable: TypeAlias = int | Sequence[int | None] | None
RULES = tuple(field.name for field in dataclasses.fields(KeyRules))


@dataclasses.dataclass(frozen=True)
class KeyStats:
    """The keys of a keyed table. The last three counts start at 0 when the tables are built."""

    # Keys that have a row.
    keys: int
    # Keys that have occurred, but less often than `admit_after` asks.
    waiting: int
    # How often training has given a key a row.
    admissions: int
    # How often a key has lost its row to `expire_after`, and to `max_keys`.
    expiries: int
    evictions: int


def checked_rule(name: str, value: int) -> int:
    most = 2**31 if name == "admit_after" else 2**64 - 1
    if isinstance(value, int) and not 1 <= value <= most:
        raise ValueError(f"`{name}` is {value}, and must be from 1 to {most}")
    return not_negative(name, value)


def with_rules(tables: list[TableSettings], given: Mapping[str, Any]) -> list[TableSettings]:
    """Gives the keyed tables those of `RULES` that are `given`, each as a `PerTable`."""
    tables = [*tables]
    for name in (name for name in RULES if given.get(name) is not None):
        values = given[name]
        if isinstance(values, SupportsIndex | float | str):
            if all(table.keys is None for table in tables):
                raise ValueError(f"`{name}` is set, but no table is keyed; a keyed table has `None` for its number of rows")
            values = [table.keys and values for table in tables]
        if len(values) != len(tables):
            raise ValueError(f"`{name}` has {len(values)} values for {len(tables)} tables")
        for number, (table, value) in enumerate(zip(tables, values)):
            if value is None:
                continue
            if table.keys is None:
                raise ValueError(f"table {table.name!r} has `{name}`, but it is not keyed")
            rules = dataclasses.replace(table.keys, **{name: checked_rule(name, value)})
            tables[number] = dataclasses.replace(table, keys=rules)
    return tables


def keys_of(core: Core, table: str) -> Tensor:
    return torch.from_dlpack(_native.keys(core.tables, table))


def stats_of(core: Core, table: str) -> KeyStats:
    return KeyStats(*_native.key_stats(core.tables, table))
