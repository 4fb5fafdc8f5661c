"""Running one of PyTorch's operators on copies of the rows that its views name, and storing the rows that it changed."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hotrow.torch._rows import Viewable, as_rows

# Operators that touch only the indexed rows of their first argument, and whether they count a negative index from the end.
_INDEXED = {
    **dict.fromkeys(("index", "index_put_", "_index_put_impl_", "index_fill_"), True),
    **dict.fromkeys(("index_select", "index_copy_", "index_add_", "index_reduce_", "embedding"), False),
}


class View(Tensor):
    """A tensor with no memory. Its shape, strides and offset pick elements of `part`, as if that were contiguous."""

    part: Viewable
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def covered_rows(self) -> range:
        """The rows from that of its first element to that of its last."""
        width, first = math.prod(self.part.shape[1:]), int(self.storage_offset())
        last = first + sum((length - 1) * step for length, step in zip(self.shape, self.stride()))
        return range(first // width, last // width + 1) if self.numel() else range(0)

    def row_of_each_index(self) -> range | None:
        """The row for each index of its first dimension, if each has a row of its own."""
        width, first = math.prod(self.part.shape[1:]), int(self.storage_offset())
        if not self.dim() or not self.numel() or not self.stride(0) or self.stride(0) % width:
            return None
        reach = sum((length - 1) * step for length, step in zip(self.shape[1:], self.stride()[1:]))
        step = self.stride(0) // width
        return range(first // width, first // width + len(self) * step, step) if first % width + reach < width else None


def refuse_keyed(view: View) -> None:
    if view.part.is_keyed:
        raise NotImplementedError(
            "a keyed table's rows have no numbers, so no tensor can stand for them; use `keys`, `get_weights` and "
            "`set_weights`"
        )


class _Fetched:
    """One copy of some rows. Views of them share it, so that overlapping views still overlap."""

    def __init__(self, like: View, rows: range | Tensor, is_written: bool) -> None:
        refuse_keyed(like)
        self._part, self._rows, self._width = like.part, rows, math.prod(like.part.shape[1:])
        self._values = self._part.read(as_rows(rows)).to(like.device)
        self._before = self._bits().clone() if is_written else None

    def within(self, view: View, first_row: int) -> Tensor:
        """The copy of `view`, if the rows are consecutive from `first_row`."""
        offset = view.storage_offset() - first_row * self._width if view.numel() else 0
        return self._values.as_strided(view.shape, view.stride(), offset)

    def row_by_row(self, view: View) -> Tensor:
        """The copy of `view`, if the rows are those of some indices of its first dimension."""
        shape, strides = (len(self._rows), *view.shape[1:]), (self._width, *view.stride()[1:])
        return self._values.as_strided(shape, strides, view.storage_offset() % self._width)

    def holds(self, value: object) -> bool:
        ours = self._values.untyped_storage()
        return type(value) is Tensor and value.layout == torch.strided and value.untyped_storage() is ours

    def store(self, operator: str) -> None:
        if self._before is not None:
            self._part.write_changed(operator, self._rows, (self._bits() != self._before).any(1).cpu(), self._values)

    def _bits(self) -> Tensor:
        values = self._values.view(len(self._rows), self._width)
        return values.view(torch.int16) if values.is_floating_point() else values


def _replaced(value: Any, change: Callable[[View], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_replaced(each, change) for each in value]
    return change(value) if isinstance(value, View) else value


def _views_among(value: Any) -> list[View]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, View)]


def _overlapping(views: list[View]) -> Iterator[tuple[list[View], range]]:
    """Splits the views of one part into groups that share no rows, and gives the rows that each group covers."""
    group: list[View] = []
    rows = range(0)
    for view in sorted(views, key=lambda view: view.covered_rows().start):
        own = view.covered_rows()
        if group and own.start >= rows.stop:
            yield group, rows
            group = []
        rows = range(rows.start, max(rows.stop, own.stop)) if group else own
        group.append(view)
    yield group, rows


def _fetch_views(views: list[View], written: list[View]) -> tuple[list[_Fetched], dict[int, Tensor]]:
    """Returns the fetched rows, and each view's copy under the view's `id`."""
    all_fetched, copies, written_ids = [], {}, {*map(id, written)}
    for part in {view.part for view in views}:
        for group, covered in _overlapping([view for view in views if view.part == part]):
            spaced = group[0].row_of_each_index() if len(group) == 1 else None
            fetched = _Fetched(group[0], spaced or covered, any(id(view) in written_ids for view in group))
            all_fetched.append(fetched)
            for view in group:
                copies[id(view)] = fetched.row_by_row(view) if spaced else fetched.within(view, covered.start)
    return all_fetched, copies


def _indexed_rows(operator: str, given: dict[str, Any]) -> Tensor | None:
    """If the operator picks rows of a view by an index, returns those rows, and has the index in `given` refer to them."""
    view, name = next(iter(given.values())), "index" if "index" in given else "indices"
    if operator not in _INDEXED or not isinstance(view, View) or not (rows := view.row_of_each_index()):
        return None
    listed = given[name] if isinstance(given[name], list | tuple) else None
    index = listed[0] if listed else given[name]
    if given.get("dim", 0) not in (0, -view.dim()) or type(index) is not Tensor or given.get("out") is not None:
        return None
    if listed and index.dtype == torch.bool and index.shape == (len(view),):
        index = index.nonzero().flatten()
    if index.dtype not in (torch.int32, torch.int64):
        return None
    outside = index[(index.long() >= len(view)) | (index.long() < (-len(view) if _INDEXED[operator] else 0))]
    if outside.numel():
        raise IndexError(f"index {int(outside[0])} is out of bounds for dimension 0 with size {len(view)}")
    distinct, places = (index.long() % len(view)).unique(return_inverse=True)
    given[name] = [places, *listed[1:]] if listed else places
    ids: Tensor = distinct.cpu() * rows.step + rows.start
    return ids


def compute(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    schema, operator = func._schema.arguments, func.overloadpacket.__name__
    given = {argument.name: value for argument, value in zip(schema, args)} | kwargs
    views = [view for value in given.values() for view in _views_among(value)]
    names = [argument.name for argument in schema if argument.alias_info and argument.alias_info.is_write]
    written = [view for name in names for view in _views_among(given.get(name))]
    # A view that is also its own source needs all its rows.
    if sum(view is args[0] for view in views) == 1 and (rows := _indexed_rows(operator, given)) is not None:
        fetched, copies = _fetch_views(views[1:], [])
        fetched.append(_Fetched(views[0], rows, bool(written)))
        copies[id(views[0])] = fetched[-1].row_by_row(views[0])
    else:
        fetched, copies = _fetch_views(views, written)
    shapes = [copies[id(view)].shape for view in written]
    plain = [_replaced(value, lambda view: copies[id(view)]) for value in given.values()]
    outcome = func(*plain[: len(args)], **dict(zip(kwargs, plain[len(args) :])))
    if shapes != [copies[id(view)].shape for view in written]:
        raise ValueError(f"{func} would change the shape of a table's rows")
    originals = {id(copies[id(view)]): view for view in written}

    def result(value: Any) -> Any:
        if id(value) not in originals and any(each.holds(value) for each in fetched):
            raise NotImplementedError(f"{func} would give a view of a mere copy of a table's rows")
        return originals.get(id(value), value)

    outcome = type(outcome)(map(result, outcome)) if isinstance(outcome, list | tuple) else result(outcome)
    for each in fetched:
        each.store(operator)
    return outcome
