"""`convert`: replacing a model's large PyTorch tables with hotrow's."""

import os
from collections import Counter
from typing import Any
from urllib.parse import quote

import torch

from hotrow import _native
from hotrow.torch import nn
from hotrow.torch._single_table import SingleTable

_COUNTERPARTS: dict[type, type[SingleTable]] = {torch.nn.Embedding: nn.Embedding, torch.nn.EmbeddingBag: nn.EmbeddingBag}
_ARGUMENTS = "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse", "mode", "include_last_offset"


def convert(model: torch.nn.Module, min_weights: int = 1 << 20, **options: Any) -> torch.nn.Module:
    """Replaces each `torch.nn.Embedding` and `EmbeddingBag` that has at least `min_weights` with hotrow's, in place.

    It returns the model, or the new table if the model itself was one. The weights are copied, except that a table on the
    meta device starts with new ones. `options` go to each table, as in `hotrow.torch.nn`. Under a `storage_dir` each table
    has a folder with its name, and one that is already there resumes with its stored rows.

    Subclasses are left as they are. If a table cannot be replaced, it raises, and the model is unchanged.
    """
    named = list(model.named_modules(remove_duplicate=False))
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    replacements: dict[torch.nn.Module, SingleTable] = {}
    try:
        for name, module in named:
            table: Any = module
            if type(table) in _COUNTERPARTS and table.weight.numel() >= min_weights and table not in replacements:
                replacements[table] = _replacement(name or "model", table, owners[id(table.weight)] > 1, options)
    except BaseException:
        for replacement in replacements.values():
            replacement._core.discard()
        raise
    for name, module in named[1:]:
        if module in replacements:
            parent, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(parent), own_name, replacements[module])
    return replacements.get(model, model)


def _replacement(name: str, table: Any, is_shared: bool, options: dict[str, Any]) -> SingleTable:
    weight = table.weight
    if is_shared:
        raise NotImplementedError(f"hotrow does not support the weight of `{name}` being shared with another module")
    if table._forward_hooks or table._forward_pre_hooks or table._backward_hooks or table._backward_pre_hooks:
        raise NotImplementedError(f"`{name}` has hooks, which its replacement would lose; register them after `convert`")
    arguments = {each: getattr(table, each) for each in _ARGUMENTS if hasattr(table, each)} | options
    is_new = weight.is_meta
    if options.get("storage_dir") is not None:
        arguments["storage_dir"] = folder = os.path.join(options["storage_dir"], quote(name, safe=""))
        is_new = is_new or _native.stored_optimizer(folder) is not None
    arguments = {"device": weight.device, "dtype": weight.dtype, "_weight": None if is_new else weight} | arguments
    try:
        replacement = _COUNTERPARTS[type(table)](*weight.shape, **arguments)
    except NotImplementedError as error:
        raise NotImplementedError(f"`{name}`: {error}") from None
    return replacement.requires_grad_(weight.requires_grad).train(table.training)
