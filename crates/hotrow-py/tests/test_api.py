"""Checks the public API against api.txt. HOTROW_BLESS=1 rewrites that file; what a release has offered must stay in it."""

import dataclasses
import enum
import inspect
import os
import pkgutil
from pathlib import Path

import hotrow
import hotrow.torch
import hotrow.torchrec
import torch

LISTING = Path(__file__).parents[1] / "api.txt"


def signature(function):
    """The signature without its annotations, which each release of Python prints in its own way."""
    found = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return found.replace(parameters=parameters, return_annotation=found.empty)


def members(name, value):
    if inspect.ismodule(value):
        yield from (line for own in value.__all__ for line in members(f"{name}.{own}", getattr(value, own)))
    elif not inspect.isclass(value):
        yield f"{name}{signature(value)}" if callable(value) else name
    elif name.rpartition(".")[2] != value.__name__:
        yield f"{name} = {value.__name__}"
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{own} = {member.value!r}" for own, member in value.__members__.items())
    elif dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value) if not field.name.startswith("_"))
        yield from own_members(name, value)
    else:
        yield f"{name}{signature(value)}"
        yield from own_members(name, value)


def own_members(name, cls):
    ours = (base for base in cls.__mro__ if base.__module__.startswith("hotrow."))
    public = {own for base in ours for own in vars(base) if not own.startswith("_")}
    return (line for own in public for line in members(f"{name}.{own}", getattr(cls, own)))


def attributes():
    """The public instance attributes that `EmbeddingBags` has and `torch.nn.Module` does not."""
    module = hotrow.torch.EmbeddingBags(
        [(1, 1, hotrow.torch.EmbeddingLocation.HOST, hotrow.torch.ComputeDevice.CPU)], backend="cpu"
    )
    own = set(dir(module)) - set(dir(torch.nn.Module())) - set(dir(type(module)))
    return [f"hotrow.torch.EmbeddingBags.{name}" for name in own if not name.startswith("_")]


def listing():
    for package in (hotrow, hotrow.torch, hotrow.torchrec):
        modules = (found.name for found in pkgutil.iter_modules(package.__path__) if not found.name.startswith("_"))
        yield from (f"import {package.__name__}.{name}" for name in modules)
        yield from (
            line for name in package.__all__ for line in members(f"{package.__name__}.{name}", getattr(package, name))
        )
    yield from attributes()
    schemas = torch._C._jit_get_all_schemas()
    yield from (
        f"torch.ops.{schema}" for schema in schemas if schema.name.startswith("hotrow::") and "::_" not in schema.name
    )


def test_the_public_api_is_the_listed_one():
    found = sorted(listing())
    if os.environ.get("HOTROW_BLESS") == "1":
        LISTING.write_text("".join(f"{line}\n" for line in found))
    assert found == LISTING.read_text().splitlines()
