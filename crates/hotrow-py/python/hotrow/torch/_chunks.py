"""Reading all of a table a chunk at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from hotrow.torch._settings import not_negative

CHUNK_ROWS = 1 << 16
Chunks = Iterator[tuple[Tensor, Tensor]]


def chunks_of(ids: int | Tensor, rows: int, read: Callable[[Tensor], Tensor]) -> Chunks:
    """Yields up to `rows` ids at a time, with what `read` gives for them. `ids` is a table's rows, or its keys."""
    if not not_negative("rows", rows):
        raise ValueError("`rows` is 0, and a chunk must have at least one row")

    def chunks() -> Chunks:
        for first in range(0, ids if isinstance(ids, int) else len(ids), rows):
            own = torch.arange(first, min(ids, first + rows), device="cpu") if isinstance(ids, int) else ids[first:][:rows]
            yield own, read(own)

    return chunks()
