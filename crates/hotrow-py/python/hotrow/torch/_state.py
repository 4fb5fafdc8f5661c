"""A set of tables as the tensors of a `state_dict`. docs/formats.md describes them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotrow import _native
from hotrow.torch._core import Core
from hotrow.torch._lending import lend_from_host
from hotrow.torch._rows import parts_of
from hotrow.torch._settings import MOMENTS, Settings

VERSION = 3
# What a keyed table has beside its weights and moments.
KEY_PARTS = "ids", "ages", "waiting"
_SEEDS = 2**64
_INTEGERS = ("seed", "steps")


class Scalars(NamedTuple):
    """The numbers that a module's tables share, in the order of the native module's tuple and of the state's keys."""

    seed: int
    steps: int
    built_learning_rate: float | None
    learning_rate: float
    initial_bound: float

    def tensors(self) -> dict[str, Tensor]:
        signed = self._replace(seed=self.seed - _SEEDS if self.seed >= _SEEDS // 2 else self.seed)
        return {
            name: torch.tensor(value, dtype=torch.int64 if name in _INTEGERS else torch.float32, device="cpu")
            for name, value in signed._asdict().items()
            if value is not None
        }

    def packed(self, ranks: int) -> Tensor:
        """Packs them into a table's `NAME.scalars` tensor: int64s, with each float as its bits, and then `ranks`."""
        bits = [each.long() if name in _INTEGERS else each.view(torch.int32).long() for name, each in self.tensors().items()]
        return torch.stack([*bits, torch.tensor(ranks, device="cpu")])

    @classmethod
    def unpacked(cls, packed: Tensor) -> "Scalars":
        seed, steps = packed[:2].tolist()
        return cls(seed % _SEEDS, steps, *packed[2:-1].int().view(torch.float32).tolist())


def count_ranks() -> int:
    distributed = torch.distributed
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def needed_keys(settings: Settings) -> list[str]:
    scalars = [name for name in Scalars._fields if name != "built_learning_rate"]
    parts = ["weight", *(name for name, _, _ in MOMENTS[settings.optimizer.name])]
    of_tables = (
        f"{table.name}.{part}" for table in settings.tables for part in (*parts, *(KEY_PARTS if table.keys else ()))
    )
    return ["version", *scalars, *of_tables]


def optional_keys(settings: Settings) -> list[str]:
    ids = (f"{table.name}.ids" for table in settings.tables if not table.keys)
    return ["built_learning_rate", *ids, *(f"{table.name}.scalars" for table in settings.tables)]


def read(core: Core) -> dict[str, Tensor]:
    numbers, capsules = _native.state(core.tables)
    scalars = Scalars(*numbers)
    packed = scalars.packed(count_ranks())
    return {
        # With no keyed table, version 2 says all that there is to say.
        "version": torch.tensor(VERSION if any(table.keys for table in core.settings.tables) else 2, device="cpu"),
        **scalars.tensors(),
        **{name: torch.from_dlpack(capsule) for name, capsule in capsules.items()},
        **{f"{table}.scalars": packed.clone() for table in core.by_name},
    }


def write(core: Core, state: Mapping[str, Tensor]) -> Scalars:
    """Loads all that `state` has, or nothing if it is invalid, and returns its scalars. The tables keep what it lacks."""
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"`{name}` is of type {type(value).__name__}, and must be a tensor")
        if name in ("version", *Scalars._fields) and value.numel() != 1:
            raise ValueError(f"`{name}` has shape {list(value.shape)}, and must be one number")
    if not 1 <= (version := int(state.get("version", VERSION))) <= VERSION:
        raise ValueError(f"its format has version {version}, and this release of hotrow reads up to version {VERSION}")
    scalars = _scalars_in(core, state, version)
    if scalars.steps < 0:
        raise ValueError(f"`steps` is {scalars.steps}, and must not be negative")
    tensors = {name: tensor for table in core.by_name for name, tensor in _tensors_of(core, table, state).items()}
    _native.load_state(core.tables, scalars, {name: lend_from_host(tensor) for name, tensor in tensors.items()})
    return scalars


def _scalars_in(core: Core, state: Mapping[str, Tensor], version: int) -> Scalars:
    if version > 1 and (of_tables := _scalars_of_tables(core, state)):
        return _merged(core, state, of_tables)
    given = {name: (int if name in _INTEGERS else float)(state[name]) for name in Scalars._fields if name in state}
    values: dict[str, Any] = Scalars(*_native.scalars(core.tables))._asdict() | given
    if version == 1 or not {"learning_rate", "built_learning_rate"} <= given.keys():
        values["built_learning_rate"] = None
    values["seed"] %= _SEEDS
    return Scalars(**values)


def _scalars_of_tables(core: Core, state: Mapping[str, Tensor]) -> dict[str, Scalars]:
    """The scalars of each table that was saved among several ranks. The state's top-level scalars may be any rank's."""
    found = {}
    for table in core.by_name:
        if (packed := state.get(f"{table}.scalars")) is None:
            continue
        if (packed.dtype, packed.shape) != (torch.int64, (length := len(Scalars._fields) + 1,)):
            raise ValueError(f"`{table}.scalars` is {packed.dtype} {list(packed.shape)}, and must be {length} int64")
        if packed[-1] > 1:
            found[table] = Scalars.unpacked(packed)
    return found


def _merged(core: Core, state: Mapping[str, Tensor], of_tables: dict[str, Scalars]) -> Scalars:
    """Merges the scalars of tables that different modules may have saved. Raises if they disagree where it matters."""
    # The rows that a state does not list follow from the seed and the bound.
    listed = [table for table in of_tables if f"{table}.ids" in state]
    seeded = [table for table in listed if of_tables[table].initial_bound]
    every = [*of_tables]
    must_agree = {"learning_rate": every, "built_learning_rate": every, "initial_bound": listed, "seed": seeded}
    if core.settings.optimizer.name.endswith("adam"):
        must_agree["steps"] = every
    for name, tables in must_agree.items():
        values = {getattr(of_tables[table], name): table for table in tables}
        if len(values) > 1:
            found = " and ".join(f"{value} for table {table!r}" for value, table in values.items())
            raise ValueError(f"`{name}` was saved as {found}, and the tables of one module share theirs")
    return of_tables[(seeded or listed or every)[0]]._replace(steps=max(each.steps for each in of_tables.values()))


def _tensors_of(core: Core, table: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors to load into `table`, with any that `state` lacks read from the table. Empty if `state` has none."""
    if core.by_name[table].keys:
        return _keyed_tensors_of(core, table, state)
    parts, ids = parts_of(core, table), f"{table}.ids"
    given = {key: state[key] for key in (ids, *(part.key for part in parts)) if key in state}
    lacking = [part for part in parts if part.key not in given]
    if ids in given and lacking:
        keys = ", ".join(part.key for part in parts)
        raise ValueError(f"table {table!r} lists its rows, so it takes all of {keys} or none")
    for part in parts:
        # In a state, a row-wise moment is one column.
        needed = [given[ids].numel() if ids in given else part.shape[0], *(part.shape[1:] or [1])]
        if part.key in given and list(given[part.key].shape) != needed:
            raise ValueError(f"`{part.key}` has shape {list(given[part.key].shape)}, and the table needs {needed}")
    return given and given | {part.key: part.read(range(part.shape[0])).view(part.shape[0], -1) for part in lacking}


def _keyed_tensors_of(core: Core, table: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A moment that `state` lacks stays as it is for the keys that the table already has, and is zero for the others."""
    weights, *moments = parts_of(core, table)
    needed = [*(f"{table}.{name}" for name in KEY_PARTS), weights.key]
    given = {key: state[key] for key in (*needed, *(part.key for part in moments)) if key in state}
    if given and not given.keys() >= {*needed}:
        raise ValueError(f"table {table!r} is keyed, so it takes all of {', '.join(needed)} or none")
    kept = (part for part in moments if given and part.key not in given)
    return given | {part.key: part.read(given[needed[0]]).view(-1, *part.shape[1:] or [1]) for part in kept}


def copy_keyed(old: Core, new: Core, keeps_state: bool) -> None:
    """Gives the keyed tables of `new` the keys and rows of those of `old`, through a copy in host memory."""
    if keyed := [table.name for table in old.settings.tables if table.keys]:
        names = *KEY_PARTS, *(part.name for part in parts_of(old, keyed[0])[: None if keeps_state else 1])
        state, dtype = read(old), parts_of(new, keyed[0])[0].dtype
        tensors = {f"{table}.{name}": state[f"{table}.{name}"] for table in keyed for name in names}
        write(new, {key: each.to(dtype) if key.endswith(".weight") else each for key, each in tensors.items()})
