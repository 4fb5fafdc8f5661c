"""Writing a sharded collection for servers. Each rank writes its own files into one folder, and rank 0 then lists them."""

import functools
import json
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from hotrow import _native
from hotrow.torch import ComputeDevice, EmbeddingBags, EmbeddingLocation
from hotrow.torchrec._sharded import _DATA_PARALLEL, ShardedEmbeddingCollection, _Sharded

INDEX = "hotrow-shards.json"
VERSION = 1
_replicated: weakref.WeakKeyDictionary[nn.Module, EmbeddingBags] = weakref.WeakKeyDictionary()


def save_weights(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a sharded collection's weights into `folder`, which `hotrow.torch.load` opens as whole tables.

    Every rank must call it, with a folder that they share. `model` is the collection, or a module that has only one.
    """
    _save(model, Path(folder), functools.partial(_native.save_as, with_state=False, is_private=False))


def save_changes(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes what has changed since the last `save_weights` or `save_changes`, for a server's `load_changes`.

    Every rank must call it, with a new folder that they share. If it fails, start again with `save_weights`.
    """
    _save(model, Path(folder), _native.Tables.save_changes)


def _save(model: nn.Module, folder: Path, write: Callable[[_native.Tables, Path], None]) -> None:
    collections = {name: module for name, module in model.named_modules() if isinstance(module, _Sharded)}
    if len(collections) != 1:
        raise ValueError(f"the model has the hotrow collections {[*collections]}, and a folder takes one; pass each in turn")
    [collection] = collections.values()
    plan = collection.module_sharding_plan
    if foreign := sorted(name for name in plan.keys() - collection._served if plan[name].sharding_type != _DATA_PARALLEL):
        raise NotImplementedError(f"the tables {foreign} are neither hotrow's nor data-parallel")

    def write_own() -> dict[str, str | None]:
        folder.mkdir(parents=True, exist_ok=True)
        positions = {}
        for name, tables in _files_of(collection).items():
            write(tables, folder / name)
            positions[name] = _native.position(tables)
        return positions

    files = {name: position for own in _on_every_rank(collection, write_own) for name, position in own.items()}
    _on_every_rank(collection, lambda: None if collection._env.rank else _write_index(collection, folder, files))


def _on_every_rank(collection: _Sharded, work: Callable[[], Any]) -> list[Any]:
    """Returns what `work` gives on each rank. If it raises on one, this raises on all."""
    problem, own = None, None
    try:
        own = work()
    except Exception as error:  # noqa: BLE001 - the other ranks would otherwise wait for ever
        problem = error
    found: list[Any] = [(problem is not None, own)] * collection._env.world_size
    if len(found) > 1:
        dist.all_gather_object(found, found[0], collection._env.process_group)
    if problem is not None:
        raise problem
    if failed := [rank for rank, (has_failed, _) in enumerate(found) if has_failed]:
        raise RuntimeError(f"ranks {failed} could not write their files, and their errors say why")
    return [each for _, each in found]


def _files_of(collection: _Sharded) -> dict[str, _native.Tables]:
    """This rank's tables, by the names of their files."""
    files, rank = {}, collection._env.rank
    for number, module in enumerate(collection._own_tables):
        if module._tables.steps() != module._core.step_count:
            module._tables.set_steps(module._core.step_count)
        files[f"rank-{rank}-{number}.safetensors"] = module._tables
    if rank == 0 and (replicated := _copy_of_replicated(collection)) is not None:
        files["replicated.safetensors"] = replicated._tables
    return files


def _copy_of_replicated(collection: _Sharded) -> EmbeddingBags | None:
    """Data-parallel tables are PyTorch's own. So a copy of them in host memory is kept, and shows which rows have changed."""
    modules = getattr(collection, collection._tables_name)
    names = sorted(collection.module_sharding_plan.keys() - collection._served)
    weights = {name: modules[name].weight.detach().to("cpu", torch.float32) for name in names}
    if weights and collection not in _replicated:
        specs = [(len(each), each.shape[1], EmbeddingLocation.HOST, ComputeDevice.CPU) for each in weights.values()]
        _replicated[collection] = EmbeddingBags(specs, table_names=names, backend="cpu", seed=0)
    for name, weight in weights.items():
        copy = _replicated[collection]
        changed = (copy.get_weights(name).view(torch.int32) != weight.view(torch.int32)).any(1).nonzero().flatten()
        if len(changed):
            copy.set_weights(name, weight[changed], changed)
    return _replicated.get(collection)


def _write_index(collection: _Sharded, folder: Path, files: dict[str, str]) -> None:
    configs, keyed = getattr(collection, collection._configs_name), collection._options.keyed
    is_sequence = isinstance(collection, ShardedEmbeddingCollection)
    poolings = {"none"} if is_sequence else {config.pooling.name.lower() for config in configs}
    index = {
        "version": VERSION,
        "files": files,
        "tables": {each.name: [0 if each.name in keyed else each.num_embeddings, each.embedding_dim] for each in configs},
        "lookups": {
            "features": [config.name for config in configs for _ in config.feature_names],
            "pooling": poolings.pop() if len(poolings) == 1 else None,
        },
    }
    with open(draft := folder / f".{INDEX}", "w", encoding="utf-8") as stream:
        json.dump(index, stream, indent=1)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(folder / INDEX)
