"""A set of tables as the tensors of a `state_dict`. docs/storage.md describes them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hotrow import _native
from hotrow.torch._lending import lend_from_host
from hotrow.torch._settings import MOMENTS, Settings

VERSION = 1
_NUMBERS = {"seed": torch.int64, "steps": torch.int64, "learning_rate": torch.float32, "initial_bound": torch.float32}
_SEEDS = 2**64


def needed_keys(settings: Settings) -> list[str]:
    parts = ["weight", *(name for name, _, _ in MOMENTS[settings.optimizer.name])]
    return ["version", *_NUMBERS, *(f"{table.name}.{part}" for table in settings.tables for part in parts)]


def optional_keys(settings: Settings) -> list[str]:
    return [f"{table.name}.ids" for table in settings.tables]


def read(tables: _native.Tables) -> dict[str, Tensor]:
    (seed, *others), capsules = _native.state(tables)
    numbers = zip(_NUMBERS.items(), [seed - _SEEDS if seed >= _SEEDS // 2 else seed, *others])
    return {
        "version": torch.tensor(VERSION, device="cpu"),
        **{name: torch.tensor(value, dtype=dtype, device="cpu") for (name, dtype), value in numbers},
        **{name: torch.from_dlpack(capsule) for name, capsule in capsules.items()},
    }


def write(tables: _native.Tables, settings: Settings, state: Mapping[str, Tensor]) -> None:
    """Replaces all that `state` has, or nothing. The tables keep what it lacks."""
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"`{name}` is of type {type(value).__name__}, and must be a tensor")
        if name in ("version", *_NUMBERS) and value.numel() != 1:
            raise ValueError(f"`{name}` has shape {list(value.shape)}, and must be one number")
    if (version := int(state.get("version", VERSION))) != VERSION:
        raise ValueError(f"its format has version {version}, and this release of hotrow reads version {VERSION}")
    whole = dict(state) if all(name in state for name in needed_keys(settings)) else _completed(tables, settings, state)
    del whole["version"]
    seed, steps, learning_rate, initial_bound = (whole.pop(name) for name in _NUMBERS)
    if int(steps) < 0:
        raise ValueError(f"`steps` is {int(steps)}, and must not be negative")
    numbers = int(seed) % _SEEDS, int(steps), float(learning_rate), float(initial_bound)
    _native.load_state(tables, numbers, {name: lend_from_host(tensor) for name, tensor in whole.items()})


def _completed(tables: _native.Tables, settings: Settings, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    present = read(tables)
    for table in settings.tables:
        ids = f"{table.name}.ids"
        parts = [name for name in present if name.rpartition(".")[0] == table.name and name != ids]
        given = [name for name in parts if name in state]
        if len(given) == len(parts):
            present.pop(ids, None)
        elif ids in state or (given and ids in present):
            raise ValueError(f"table {table.name!r} lists its rows, so it takes all of {', '.join(parts)} or none")
    return present | dict(state)
