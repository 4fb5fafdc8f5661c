"""`load`, and the `Reader` that it returns: tables that only answer lookups, from any number of threads."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hotrow import _native
from hotrow.torch._batch import samples_of
from hotrow.torch._chunks import CHUNK_ROWS, Chunks, chunks_of
from hotrow.torch._devices import checks_after_waits, device_and_backend, ordinal_of
from hotrow.torch._enums import BoundsCheckMode, PoolingMode, SparseType
from hotrow.torch._lending import lend_from_host
from hotrow.torch._library import define, refuse_export
from hotrow.torch._module import MemoryUse
from hotrow.torch._registry import readers
from hotrow.torch._settings import DTYPES, choice, float_type, not_negative, precision_of, skips_bad_ids
from hotrow.torch._stats import Stats, stats_from

PRECISIONS = [*DTYPES, "int8", "int4"]
_is_compiling = torch.compiler.is_compiling


# The native module reads these fields.
@dataclass(frozen=True)
class ReaderSettings:
    backend: str
    ordinal: int
    features: list[str]
    pooling: str | None
    cache_bytes: int | None
    skips_bad_ids: bool
    allows_padding: bool


@dataclass(frozen=True)
class Feature:
    """One feature of a reader's requests, and the table that it reads. A keyed table has `None` for its rows."""

    table: str
    rows: int | None
    width: int
    precision: SparseType
    # "device", "host" or "disk".
    placement: str


class ReaderModule(nn.Module):
    """The lookups of a native reader."""

    def __init__(
        self, native: _native.Reader, device: torch.device, backend: str, dtype: torch.dtype, mode: BoundsCheckMode
    ) -> None:
        super().__init__()
        self._native, self._output_dtype, self._number = native, dtype, readers.register(self)
        self.current_device, self.backend, self.bounds_check_mode = device, backend, mode
        self.pooling_mode = PoolingMode[native.pooling().upper()]
        self._widths = [width for _, _, width, _, _ in native.features()]
        self._warns_of_skips = mode.name.endswith("WARNING")
        self._follow_placements()
        if device.type == "cuda":
            self._graphs = _Graphs(native, device)
            checks_after_waits.add(self._graphs)

    def _follow_placements(self) -> None:
        # Only the host can reach a disk table's rows.
        self._needs_host_tensors = self.current_device.type == "cuda" and not self._native.has_lanes()

    def forward(self, indices: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """Looks up a request. Any number of threads may do so at once, and a bad request raises `ValueError` in its own.

        `indices` has the ids of all the bags, feature after feature. `offsets` has the start of each bag, and then the end
        of the last one. Without `offsets`, a vector has one id for each bag, and a matrix has one bag in each row.

        The result is on the device of `indices`, and has no gradient. Its shape is [samples, sum of the features' widths].
        Under `PoolingMode.NONE` it is [ids, width], or without `offsets` the shape of `indices` and then the width.
        """
        if offsets is None and isinstance(indices, Tensor) and indices.dim() != 1:
            return self._look_up_shaped(indices, per_sample_weights)
        if _is_compiling():
            return self._look_up_in_graph(indices, offsets, per_sample_weights)
        if self._needs_host_tensors and indices.is_cuda and not torch.cuda.is_current_stream_capturing():
            offsets, weights = (None if each is None else each.cpu() for each in (offsets, per_sample_weights))
            return self.forward(indices.cpu(), offsets, weights).to(indices.device)
        output = self._native.lookup(indices, offsets, per_sample_weights, self._output_dtype)
        if self._warns_of_skips and (skipped := self._native.take_skip_warning()):
            warnings.warn(skipped, RuntimeWarning, stacklevel=2)
        return output

    def _look_up_shaped(self, indices: Tensor, weights: Tensor | None) -> Tensor:
        if self.pooling_mode == PoolingMode.NONE:
            return self.forward(indices.flatten(), None, weights).view(*indices.shape, self._widths[0])
        if indices.dim() != 2:
            raise ValueError(f"`indices` has shape {list(indices.shape)}, and with no `offsets` must be a vector or a matrix")
        return self.forward(indices, torch.arange(indices.shape[0] + 1, device=indices.device) * indices.shape[1], weights)

    def _look_up_in_graph(self, indices: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        features = len(self._widths)
        samples = indices.numel() // features if offsets is None else samples_of(offsets, features, None)
        shape = (indices.numel(), self._widths[0]) if self.pooling_mode == PoolingMode.NONE else (samples, sum(self._widths))
        weights = None if weights is None else weights.detach()
        output: Tensor = torch.ops.hotrow._read(indices, offsets, weights, self._number, shape, self._output_dtype)
        return output

    def memory_use(self) -> MemoryUse:
        """Returns the memory that the tables hold now."""
        return MemoryUse(*self._native.memory_use())

    def stats(self) -> Stats:
        """Returns the tables' statistics. Those of the cache count a sample of the requests since the last refresh."""
        return stats_from(self._native.stats())


class _Graphs:
    """Raises the bad requests that CUDA graphs have replayed, which have no call of their own to fail in."""

    def __init__(self, native: _native.Reader, device: torch.device) -> None:
        self._native, self._device = native, device

    def check(self) -> None:
        if self._native.is_captured():
            torch.cuda.synchronize(self._device)
            self._native.check_graphs()


class Reader(ReaderModule):
    """The tables of a checkpoint or a store, for lookups. `load` makes one, and docs/serving.md describes it."""

    @property
    def features(self) -> list[Feature]:
        """The features of a request, in order."""
        described = self._native.features()
        return [Feature(name, rows, width, SparseType(precision), place) for name, rows, width, precision, place in described]

    @property
    def steps(self) -> int:
        """The count of training steps of the flush, the checkpoint or the change file that it serves."""
        return self._native.steps()

    def refresh(self) -> bool:
        """Moves to the store's newest flush, or to the checkpoint now at its path. Returns whether that is another.

        Lookups go on meanwhile, and each sees one whole version. If it raises, the old version is still served.
        """
        has_moved = self._native.refresh()
        self._follow_placements()
        return has_moved

    def load_changes(self, path: str | os.PathLike[str]) -> None:
        """Applies the next change file, or the folder in which a sharded model's ranks have saved theirs.

        Lookups go on meanwhile, and each sees all of the changes or none. If it raises, the reader is as it was.
        """
        os.stat(path)
        self._native.load_changes(path)

    def catch_up(self, folder: str | os.PathLike[str]) -> int:
        """Applies, in order, all the change files in `folder` that are next for this reader. Returns how many there were.

        If later ones need another checkpoint, it refreshes and goes on. It raises if the reader is still behind.
        """
        os.stat(folder)
        try:
            return self._native.catch_up(folder)
        finally:
            self._follow_placements()

    def iter_weights(self, table: str, rows: int = CHUNK_ROWS) -> Chunks:
        """Yields all the ids of `table` with their weights as `float32`, up to `rows` at a time and on the CPU."""
        found = next((feature for feature in self.features if feature.table == table), None)
        if found is None:
            raise ValueError(f"there is no table {table!r}")

        def read(ids: Tensor) -> Tensor:
            return torch.from_dlpack(self._native.read_rows(table, lend_from_host(ids))).view(len(ids), found.width)

        return chunks_of(found.rows or torch.from_dlpack(self._native.keys(table)), rows, read)

    def __getstate__(self) -> Any:
        raise TypeError("a `Reader` cannot be pickled or copied; share it among threads, or call `load` in each spawned process")

    def extra_repr(self) -> str:
        return f"{len(self._widths)} features, {self.pooling_mode.name}, steps={self.steps}, backend={self.backend!r}"


def serving_device(device: torch.device | str | int | None, backend: str | None) -> tuple[torch.device, str]:
    """`device_and_backend`, with PyTorch's current GPU as the default if it has one."""
    return device_and_backend(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device, backend)


def output_dtype_of(value: SparseType | torch.dtype) -> torch.dtype:
    return DTYPES[precision_of(value, "output_dtype") if isinstance(value, torch.dtype) else float_type("output_dtype", value)]


def load(
    path: str | os.PathLike[str],
    precision: SparseType | torch.dtype | str | None = None,
    backend: str | None = None,
    *,
    device: torch.device | str | int | None = None,
    placement: str | None = None,
    cache_bytes: int | None = None,
    host_cache_bytes: int | None = None,
    pooling_mode: PoolingMode | None = None,
    features: Sequence[str] | None = None,
    output_dtype: SparseType | torch.dtype = torch.float32,
    bounds_check_mode: BoundsCheckMode = BoundsCheckMode.FATAL,
    allow_padding: bool = False,
) -> Reader:
    """Opens a checkpoint, the last flush of a `storage_dir`, or the folder of `hotrow.torchrec.save_weights`, for lookups.

    It only reads them, so a trainer may go on.

    - `precision`: "fp32", "fp16", "bf16", "int8", "int4", or their `SparseType` or dtype, to which every table is converted.
    - `backend`, `device`: where the tables run. The default is PyTorch's current GPU if it has one, and else the CPU.
    - `placement`: "device", "host" or "disk", for every table. By default the smallest tables go on the device, the next in
      host memory, and the rest on disk.
    - `cache_bytes`, `host_cache_bytes`: the most device memory for cached rows, and host memory for disk tables' rows.
    - `pooling_mode`, `features`: how bags are pooled, and the name of each feature's table. The default is as in training.
    - `allow_padding`: ignore ids after the last offset, which are otherwise an error.
    """
    # This raises FileNotFoundError and its like, which the native module does not tell apart.
    os.stat(path)
    if os.path.exists(shards := os.path.join(path, "rank-0", "shards.json")):
        advice = "open one of those, or what `hotrow.torchrec.save_weights` writes"
        raise ValueError(f"{os.fspath(path)} has the stores of a sharded model, as {shards} lists; {advice}")
    if placement not in (None, "device", "host", "disk"):
        raise ValueError(f'`placement` is {placement!r}, and must be "device", "host" or "disk"')
    if features is not None and (isinstance(features, str) or {type(name) for name in features} != {str}):
        raise ValueError(f"`features` is {features!r}, and must be a list with a table's name for each feature")
    (device, backend), dtype = serving_device(device, backend), output_dtype_of(output_dtype)
    mode = choice("bounds_check_mode", bounds_check_mode, BoundsCheckMode)
    settings = ReaderSettings(
        backend=backend,
        ordinal=ordinal_of(device, backend),
        features=list(features or []),
        pooling=None if pooling_mode is None else choice("pooling_mode", pooling_mode, PoolingMode).name.lower(),
        cache_bytes=None if cache_bytes is None else not_negative("cache_bytes", cache_bytes),
        skips_bad_ids=skips_bad_ids(mode),
        allows_padding=bool(allow_padding),
    )
    precision = precision_of(precision, "precision") if isinstance(precision, torch.dtype) else precision
    stored = None if precision is None else choice("precision", precision, SparseType, PRECISIONS).value
    host_bytes = None if host_cache_bytes is None else not_negative("host_cache_bytes", host_cache_bytes)
    return Reader(_native.Reader.open(path, settings, stored, placement, host_bytes), device, backend, dtype, mode).eval()


def _read(indices: Tensor, offsets: Tensor | None, weights: Tensor | None, number: int, *_: object) -> Tensor:
    return readers.numbered(number).forward(indices, offsets, weights)


def _fake_read(indices: Tensor, *rest: Any) -> Tensor:
    refuse_export()
    return indices.new_empty(rest[-2], dtype=rest[-1])


_REQUEST = "Tensor indices, Tensor? offsets, Tensor? weights"
define("_read", f"({_REQUEST}, int reader, SymInt[] shape, ScalarType dtype) -> Tensor", _read, _fake_read)
