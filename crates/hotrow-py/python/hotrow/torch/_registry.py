"""The modules that are alive. A compiled graph knows one by its number, and a list of parameters by its empty parameter."""

import itertools
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hotrow.torch._module import TableModule

_modules: "weakref.WeakValueDictionary[int, TableModule]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(module: "TableModule") -> int:
    _modules[number := next(_numbers)] = module
    return number


def module_numbered(number: int) -> "TableModule":
    if (module := _modules.get(number)) is None:
        raise RuntimeError("a compiled graph uses tables whose module no longer exists")
    return module


def by_anchor() -> dict[int, "TableModule"]:
    """Each module under the `id` of its empty parameter."""
    return {id(module.placeholder_autograd_tensor): module for module in _modules.values()}
