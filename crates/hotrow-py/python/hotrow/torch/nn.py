"""PyTorch's `Embedding` and `EmbeddingBag`, for tables of any size. Train them with `hotrow.torch.optim`.

Both take PyTorch's arguments. `max_norm` and `scale_grad_by_freq` raise `NotImplementedError`, and the gradient is sparse
whatever `sparse` says. hotrow adds these arguments:

- `placement`: "device", "host" or "disk". By default a table goes on the device if it fits, and otherwise in host memory
  behind a cache.
- `cache_bytes`: the most device memory for that cache.
- `storage_dir`: a folder that keeps the table and its optimizer's state from run to run. It puts the table on disk, unless
  `placement` says otherwise.
- `host_cache_bytes`: the most host memory for the rows of a table on disk.
- `backend`: "cpu", "wgpu", "cuda" or "hip". The default is `HOTROW_BACKEND`, or else follows `device`.
- `seed`: decides the initial weights. By default it is drawn from PyTorch's generator.

With `None` for `num_embeddings` a table is keyed: every int64 is an id with a row of its own. Such a table also takes
`admit_after`, `expire_after`, `max_keys` and `expected_keys`, which docs/keys.md describes.
"""

import torch
from torch import Tensor
from torch.nn import functional
from typing_extensions import Self, Unpack

from hotrow.torch._batch import Batch
from hotrow.torch._single_table import Options, SingleTable

__all__ = ["Embedding", "EmbeddingBag"]


def _refuse_unsupported(max_norm: float | None, scale_grad_by_freq: bool) -> None:
    for name, is_given in ("max_norm", max_norm is not None), ("scale_grad_by_freq", scale_grad_by_freq):
        if is_given:
            raise NotImplementedError(f"hotrow does not support `{name}`")


def _shape_of(embeddings: Tensor) -> tuple[int, int]:
    if embeddings.dim() != 2:
        raise ValueError(f"`embeddings` has shape {list(embeddings.shape)}, and must have two dimensions")
    return embeddings.shape[0], embeddings.shape[1]


def _rows_of(table: SingleTable, ids: Tensor) -> Tensor:
    """A row for each id. `ids` must have at least one dimension."""
    dtype = table.placeholder_autograd_tensor.dtype
    return table._look_up(Batch(ids.numel(), ids, None, None), (*ids.shape, table.embedding_dim), dtype)


class Embedding(SingleTable, torch.nn.Embedding):  # type: ignore[override]
    """`torch.nn.Embedding`: gives the row of each id."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[Options],
    ) -> None:
        _refuse_unsupported(max_norm, scale_grad_by_freq)
        super().__init__((num_embeddings, embedding_dim), "none", padding_idx, _weight, device, dtype, options)
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        self.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        **options: Unpack[Options],
    ) -> Self:
        """Makes a table from a copy of `embeddings`, on their device."""
        given = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        rows, width = _shape_of(embeddings)
        return cls(rows, width, *given, embeddings, freeze, **options)

    def forward(self, input: Tensor) -> Tensor:
        """Returns the rows of ids of any shape. A bad id raises `ValueError`: on a GPU, within a few steps."""
        return _rows_of(self, input) if input.dim() else _rows_of(self, input.unsqueeze(0)).squeeze(0)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}{self._set_options()}"


class EmbeddingBag(SingleTable, torch.nn.EmbeddingBag):  # type: ignore[override]
    """`torch.nn.EmbeddingBag`: gives the sum, the mean or the maximum of each bag's rows."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[Options],
    ) -> None:
        _refuse_unsupported(max_norm, scale_grad_by_freq)
        # The tables' own mean would count padding in a bag's length.
        poolings = {"sum": "sum", "mean": "mean" if padding_idx is None else "sum", "max": "max"}
        if mode not in poolings:
            raise ValueError(f'`mode` is {mode!r}, and must be "sum", "mean" or "max"')
        shape = num_embeddings, embedding_dim
        super().__init__(shape, poolings[mode], padding_idx, _weight, device, dtype, options)
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Makes a table from a copy of `embeddings`, on their device."""
        given = max_norm, norm_type, scale_grad_by_freq, mode, sparse, embeddings, include_last_offset, padding_idx
        rows, width = _shape_of(embeddings)
        return cls(rows, width, *given, **options).requires_grad_(not freeze)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """Pools the bags: the rows of a matrix of ids, or the parts of a vector of ids that start at `offsets`.

        A bad id or offset raises `ValueError`: on a GPU, within a few steps.
        """
        weights, bounds = per_sample_weights, self._bounds(input, offsets)
        if weights is not None and self.mode != "sum":
            raise NotImplementedError(f'`per_sample_weights` needs mode "sum", and the mode is "{self.mode}"')
        if weights is not None and weights.shape != input.shape:
            raise ValueError(f"`per_sample_weights` has shape {list(weights.shape)}, and `input` {list(input.shape)}")
        if self.mode == "max":
            return self._maximum(input.flatten(), bounds)
        dtype, bags = self.placeholder_autograd_tensor.dtype, bounds.numel() - 1
        if self.padding_idx is None:
            return self._look_up(Batch(bags, input, bounds, weights), (bags, self.embedding_dim), dtype)
        is_kept = input != self.padding_idx
        weights = is_kept.float() if weights is None else torch.where(is_kept, weights, 0)
        if self.mode == "sum":
            return self._look_up(Batch(bags, input, bounds, weights), (bags, self.embedding_dim), dtype)
        sums = self._look_up(Batch(bags, input, bounds, weights), (bags, self.embedding_dim), torch.float32)
        # The lookup reports bad offsets. Here they must only stay in bounds.
        lengths = functional.pad(is_kept.flatten().cumsum(0), (1, 0))[bounds.clamp(0, input.numel())].diff()
        return (sums / lengths.clamp(min=1).unsqueeze(1)).to(dtype)

    def _bounds(self, ids: Tensor, offsets: Tensor | None) -> Tensor:
        """The start of each bag, and then the end of the last."""
        if ids.is_nested:
            raise NotImplementedError("hotrow does not support nested tensors; pass their values and offsets")
        if ids.dim() == 2 and offsets is None:
            return torch.arange(ids.shape[0] + 1, device=ids.device) * ids.shape[1]
        if ids.dim() != 1 or offsets is None or offsets.dim() != 1:
            raise ValueError("`input` must be a matrix with no `offsets`, or a vector with a vector of `offsets`")
        if self.include_last_offset and not offsets.numel():
            raise ValueError("`offsets` is empty, and `include_last_offset` needs at least one")
        return offsets if self.include_last_offset else torch.cat((offsets, offsets.new_full((1,), ids.numel())))

    def _maximum(self, ids: Tensor, bounds: Tensor) -> Tensor:
        """Looks up a row for each id, and leaves the maximum and its gradient to PyTorch."""
        dtype = self.placeholder_autograd_tensor.dtype
        rows = self._look_up(Batch(bounds.numel() - 1, ids, bounds, None), (ids.numel(), self.embedding_dim), dtype)
        # The lookup reports bad offsets. Here they must only stay in bounds, and in order.
        starts = functional.pad(bounds[1:].clamp(0, ids.numel()).cummax(0).values, (1, 0))[:-1].long()
        # Padding stands for one more row, which PyTorch leaves out.
        positions = torch.arange(ids.numel(), device=ids.device)
        if self.padding_idx is not None:
            positions = positions.masked_fill(ids == self.padding_idx, ids.numel())
        return functional.embedding_bag(positions, functional.pad(rows, (0, 0, 0, 1)), starts, mode="max", padding_idx=-1)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, mode={self.mode!r}{self._set_options()}"
