"""What is alive, for code that cannot hold it. A compiled graph knows a module or a calibrator by its number, and a list of
parameters knows a module by its empty parameter."""

import itertools
import weakref
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from hotrow.torch._calibrator import Calibrator
    from hotrow.torch._module import TableModule
    from hotrow.torch._reader import ReaderModule

Member = TypeVar("Member")


class Registry(Generic[Member]):
    """Numbers objects, and does not keep them alive. `when_gone` is the error for the number of one that has been freed."""

    def __init__(self, when_gone: str) -> None:
        self.alive: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self._numbers, self._when_gone = itertools.count(), when_gone

    def register(self, member: Member) -> int:
        self.alive[number := next(self._numbers)] = member
        return number

    def numbered(self, number: int) -> Member:
        if (member := self.alive.get(number)) is None:
            raise RuntimeError(self._when_gone)
        return member


modules: "Registry[TableModule]" = Registry("a compiled graph uses tables whose module no longer exists")
readers: "Registry[ReaderModule]" = Registry("a compiled graph uses a reader that no longer exists")
calibrators: "Registry[Calibrator]" = Registry("a compiled graph uses a calibrator that no longer exists")


def by_anchor() -> dict[int, "TableModule"]:
    """Each module under the `id` of its empty parameter."""
    return {id(module.placeholder_autograd_tensor): module for module in modules.alive.values()}
