"""`IntNBitTableBatchedEmbeddingBagsCodegen`: a reader with the arguments and the row layout of FBGEMM's inference tables."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.dlpack import to_dlpack

from hotrow import _native
from hotrow.torch._devices import ordinal_of
from hotrow.torch._enums import BoundsCheckMode, EmbeddingLocation, PoolingMode, SparseType
from hotrow.torch._lending import lend_from_host
from hotrow.torch._live import LiveRows
from hotrow.torch._reader import PRECISIONS, ReaderModule, ReaderSettings, output_dtype_of, serving_device
from hotrow.torch._rows import as_rows, lend_rows, pieces_of
from hotrow.torch._settings import DTYPES, choice, not_negative, refuse_unsupported, skips_bad_ids

Spec: TypeAlias = tuple[str, int, int, SparseType, EmbeddingLocation]
Weights: TypeAlias = tuple[Tensor, Tensor | None]

# A float16 scale and a float16 bias.
HEADER_BYTES = 4
_BITS = {"int8": 8, "int4": 4}
_CPU = torch.device("cpu")
# FBGEMM's arguments that would change no result here.
_IGNORED = {
    "cache_algorithm",
    "cache_assoc",
    "cacheline_alignment",
    "feature_names_per_table",
    "fp8_exponent_bias",
    "fp8_exponent_bits",
    "indices_dtype",
    "pruning_hash_load_factor",
    "use_array_for_index_remapping",
}


@dataclass(frozen=True)
class StoredRows:
    """The bytes of a table's rows, laid out as FBGEMM would have them."""

    native: _native.Reader
    compute_device: torch.device
    table: str
    rows: int
    # The bytes of a row with no padding, and those of them that are its scale and bias.
    size: int
    header: int
    pitch: int
    has_header_last: bool
    # Whether it stands for the scale and the bias alone, as float16.
    is_header: bool = False
    name = "weight"
    is_keyed = is_resumed = is_stored = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, 2 if self.is_header else self.pitch

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.is_header else torch.uint8

    def read(self, rows: range | Tensor) -> Tensor:
        stored = self._export(rows)
        if self.is_header:
            return stored[:, :HEADER_BYTES].clone(memory_format=torch.contiguous_format).view(torch.float16)
        return functional.pad(stored.roll(-self.header, 1) if self.has_header_last else stored, (0, self.pitch - self.size))

    def write(self, rows: range | Tensor, values: Tensor) -> None:
        self.write_together([(self, rows, values)])

    def write_together(self, writes: Sequence[tuple["StoredRows", range | Tensor, Tensor]]) -> None:
        """Writes to any of this module's tables. A lookup on another thread sees all of the writes or none."""
        lent = [(each.table, lend_rows(rows), lend_from_host(each._as_stored(rows, values))) for each, rows, values in writes]
        # The reader waits for its own lookups, and cannot know of a graph's replays.
        if self.native.is_captured():
            torch.cuda.synchronize(self.compute_device)
        self.native.import_rows(lent)

    def _as_stored(self, rows: range | Tensor, values: Tensor) -> Tensor:
        values = values.detach().cpu()
        if not self.is_header:
            return values[:, : self.size].roll(self.header, 1) if self.has_header_last else values[:, : self.size]
        stored = self._export(rows)
        stored[:, :HEADER_BYTES] = values.contiguous().view(torch.uint8)
        return stored

    def write_changed(self, operator: str, rows: range | Tensor, changed: Tensor, values: Tensor) -> None:
        if changed.any():
            self.write(as_rows(rows), values)

    def writing(self, operator: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _export(self, rows: range | Tensor) -> Tensor:
        stored = torch.empty(len(rows), self.size, dtype=torch.uint8, device=_CPU)
        self.native.export_rows(self.table, lend_rows(rows), to_dlpack(stored))
        return stored


def _checked_specs(specs: Sequence[Spec]) -> list[Spec]:
    if not specs:
        raise ValueError("`embedding_specs` is empty")
    checked: list[Spec] = []
    for number, spec in enumerate(specs):
        name = f"embedding_specs[{number}]"
        if len(spec) != 5:
            raise ValueError(f"`{name}` must be (name, rows, dim, SparseType, EmbeddingLocation)")
        rows, width = not_negative(f"{name}[1]", spec[1]), not_negative(f"{name}[2]", spec[2])
        location = choice(name, spec[4], EmbeddingLocation, ["device", "managed", "managed_caching", "host"])
        checked.append((spec[0], rows, width, choice(name, spec[3], SparseType, PRECISIONS), location))
    return checked


def _stored_bytes(width: int, precision: SparseType) -> tuple[int, int]:
    """The bytes of a row, and those of its scale and bias."""
    if precision.value in DTYPES:
        return width * DTYPES[precision.value].itemsize, 0
    return math.ceil(width * _BITS[precision.value] / 8) + HEADER_BYTES, HEADER_BYTES


class IntNBitTableBatchedEmbeddingBagsCodegen(ReaderModule):
    """Tables of 4, 8, 16 or 32 bits that only answer lookups, from any number of threads at once.

    It takes the arguments of FBGEMM's class of this name, and its weights as they are. An argument that hotrow does not
    support raises `NotImplementedError`, and docs/fbgemm.md lists the differences. `embedding_specs` has a tuple (name,
    rows, width, `SparseType`, `EmbeddingLocation`) for each table. The weights start as zeros. hotrow adds `backend`,
    `cache_bytes` and `allow_padding`, which are as for `EmbeddingBags`.
    """

    def __init__(
        self,
        embedding_specs: Sequence[Spec],
        feature_table_map: Sequence[int] | None = None,
        *,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: torch.device | str | int | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.FATAL,
        weight_lists: Sequence[Weights] | None = None,
        output_dtype: SparseType = SparseType.FP16,
        cache_load_factor: float = 0.2,
        row_alignment: int | None = None,
        scale_bias_size_in_bytes: int = HEADER_BYTES,
        reverse_qparam: bool = False,
        backend: str | None = None,
        cache_bytes: int | None = None,
        allow_padding: bool = False,
        **others: object,
    ) -> None:
        refuse_unsupported({name: value for name, value in others.items() if name not in _IGNORED})
        if scale_bias_size_in_bytes != HEADER_BYTES:
            raise NotImplementedError(f"hotrow does not support a `scale_bias_size_in_bytes` other than {HEADER_BYTES}")
        if not 0 <= cache_load_factor <= 1:
            raise ValueError(f"`cache_load_factor` is {cache_load_factor}, and must be from 0 to 1")
        if row_alignment is not None and not not_negative("row_alignment", row_alignment):
            raise ValueError("`row_alignment` is 0, and must be at least 1")
        specs, mode = _checked_specs(embedding_specs), choice("bounds_check_mode", bounds_check_mode, BoundsCheckMode)
        features = list(range(len(specs)) if feature_table_map is None else feature_table_map)
        if not features or not all(table in range(len(specs)) for table in features):
            raise ValueError(f"`feature_table_map` is {features}, and must list some of the {len(specs)} tables")
        chosen_device, chosen_backend = serving_device(device, backend)
        # FBGEMM's names may be empty or repeated.
        names = [spec[0] for spec in specs]
        names = names if len({*names} - {""}) == len(names) else [f"table{number}" for number in range(len(specs))]
        sizes = [_stored_bytes(width, precision) for _, _, width, precision, _ in specs]
        is_resident = [spec[4] == EmbeddingLocation.DEVICE or chosen_backend == "cpu" for spec in specs]
        uncached = EmbeddingLocation.DEVICE, EmbeddingLocation.MANAGED
        wanted = cache_load_factor * sum(spec[1] * size for spec, (size, _) in zip(specs, sizes) if spec[4] not in uncached)
        budget = int(wanted) if cache_bytes is None else not_negative("cache_bytes", cache_bytes)
        settings = ReaderSettings(
            backend=chosen_backend,
            ordinal=ordinal_of(chosen_device, chosen_backend),
            features=[names[table] for table in features],
            pooling=choice("pooling_mode", pooling_mode, PoolingMode).name.lower(),
            cache_bytes=None if all(is_resident) else budget,
            skips_bad_ids=skips_bad_ids(mode),
            allows_padding=bool(allow_padding),
        )
        tables = [
            (name, rows, width, precision.value, "device" if resides else "host")
            for name, (_, rows, width, precision, _), resides in zip(names, specs, is_resident)
        ]
        dtype = output_dtype_of(output_dtype)
        super().__init__(_native.Reader.build(tables, settings), chosen_device, chosen_backend, dtype, mode)
        self.embedding_specs, self.feature_table_map, self.reverse_qparam = specs, features, bool(reverse_qparam)
        self.row_alignment = row_alignment or (16 if chosen_device.type == "cuda" else 1)
        self._stored = [
            StoredRows(
                self._native, chosen_device, name, spec[1], size, header, size + -size % self.row_alignment, self.reverse_qparam
            )
            for name, spec, (size, header) in zip(names, specs, sizes)
        ]
        self._options: dict[str, Any] = {
            "pooling_mode": self.pooling_mode,
            "device": device,
            "bounds_check_mode": mode,
            "output_dtype": dtype,
            "row_alignment": self.row_alignment,
            "reverse_qparam": self.reverse_qparam,
            "backend": backend,
            "cache_bytes": budget,
            "allow_padding": settings.allows_padding,
        }
        if weight_lists:
            self.assign_embedding_weights(weight_lists)

    def initialize_weights(self) -> None:
        """Does nothing, since the tables are allocated when the module is built."""

    def prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        """Does nothing, since a lookup reads a miss where it lies, and the cache learns from the lookups."""

    def split_embedding_weights(self, split_scale_shifts: bool = True) -> list[Weights]:
        """Returns `uint8` views of each table's codes, and of its scales and biases if it has any. Writes reach the table.

        Without `split_scale_shifts`, the first view has whole rows, padded to `row_alignment`.
        """
        return [(first, second) for first, second, _ in self.split_embedding_weights_with_scale_bias(int(split_scale_shifts))]

    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """`split_embedding_weights`. Mode 0 gives whole rows, 1 the codes and the rest, and 2 scales and biases apart."""
        if split_scale_bias_mode not in (0, 1, 2):
            raise ValueError(f"`split_scale_bias_mode` is {split_scale_bias_mode}, and must be 0, 1 or 2")
        splits: list[tuple[Tensor, Tensor | None, Tensor | None]] = []
        for stored in self._stored:
            rows, codes = LiveRows.of(stored, _CPU), stored.size - stored.header
            if split_scale_bias_mode == 0 or not stored.header:
                splits.append((rows[:, : stored.size] if split_scale_bias_mode else rows, None, None))
                continue
            first, second = rows[:, : stored.size].split([codes, HEADER_BYTES][:: 1 if self.reverse_qparam else -1], 1)
            weights, header = (first, second) if self.reverse_qparam else (second, first)
            scales, biases = LiveRows.of(replace(stored, is_header=True), _CPU).split(1, 1)
            splits.append((weights, header, None) if split_scale_bias_mode == 1 else (weights, scales, biases))
        return splits

    def assign_embedding_weights(self, q_weight_list: Sequence[Weights]) -> None:
        """Replaces all the weights with a list such as `split_embedding_weights` gives, here or in FBGEMM."""
        if len(q_weight_list) != len(self._stored):
            raise ValueError(f"there are weights for {len(q_weight_list)} tables, and the module has {len(self._stored)}")
        for stored, (codes, header) in zip(self._stored, q_weight_list):
            _check_bytes(stored, "weights", codes, stored.size - stored.header)
            _check_bytes(stored, "scales and biases", header, stored.header)
        self._replace_all([[codes] if header is None else [header, codes] for codes, header in q_weight_list])

    def fill_random_weights(self) -> None:
        """Sets every code and float weight to a draw from PyTorch's generator. Scales and biases are kept, as in FBGEMM."""
        for stored, (_, _, width, precision, _) in zip(self._plain(), self.embedding_specs):
            for rows in pieces_of(stored):
                if stored.header:
                    values = stored.read(rows)
                    values[:, HEADER_BYTES:].random_(256)
                else:
                    values = torch.rand(len(rows), width, device=_CPU).to(DTYPES[precision.value]).view(torch.uint8)
                stored.write(rows, values)

    def embedding_inplace_update(
        self, update_table_indices: Sequence[int], update_row_indices: Sequence[Sequence[int]], update_weights: Sequence[Tensor]
    ) -> None:
        """Replaces some rows of each listed table with `uint8` rows that are padded to `row_alignment`."""
        updates = []
        for table, ids, values in zip(update_table_indices, update_row_indices, update_weights, strict=True):
            if table not in range(len(self._stored)):
                raise ValueError(f"`update_table_indices` has {table}, and there is no such table")
            stored, rows = self._stored[table], as_rows(ids)
            _check_bytes(replace(stored, rows=len(rows)), "new rows", values, stored.pitch)
            # A bad id raises here, before any row is changed.
            stored.read(rows)
            self._check_finite(table, values[:, stored.size - stored.header :] if self.reverse_qparam and stored.header else values)
            updates.append((stored, rows, values))
        self._stored[0].write_together(updates)

    def _plain(self) -> list[StoredRows]:
        """The rows with the scale and bias first, and no padding."""
        return [replace(stored, pitch=stored.size, has_header_last=False) for stored in self._stored]

    def _check_finite(self, table: int, first_bytes: Tensor) -> None:
        """`first_bytes` start with each row's scale and bias, or with its float weights."""
        stored = self._stored[table]
        dtype = DTYPES.get(self.embedding_specs[table][3].value, torch.float16)
        floats = first_bytes[:, : stored.header or stored.size].clone(memory_format=torch.contiguous_format).view(dtype)
        if not floats.isfinite().all():
            what = "a scale or bias" if stored.header else "a weight"
            raise ValueError(f"the rows for table {stored.table!r} have {what} that is not finite")

    def _replace_all(self, tables: Sequence[Sequence[Tensor]]) -> None:
        """Each table's tensors have the rows of `_plain`, side by side. If any is refused, no row is changed."""
        pieces = [(table, stored, rows) for table, stored in enumerate(self._plain()) for rows in pieces_of(stored)]
        for table, _, rows in pieces:
            self._check_finite(table, tables[table][0][rows.start : rows.stop])
        writes = [(stored, rows, _side_by_side(tables[table], rows)) for table, stored, rows in pieces]
        self._stored[0].write_together(writes)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for stored in self._plain():
            destination[f"{prefix}{stored.table}.weight"] = stored.read(range(stored.rows))

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [f"{prefix}{stored.table}.weight" for stored in self._stored]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        missing_keys += (missing := [key for key in keys if key not in state_dict])
        if 0 < len(missing) < len(keys):
            error_msgs.append(f"the state lacks {missing}, and the module's tables load together")
        if missing:
            return
        try:
            for stored, key in zip(self._stored, keys):
                _check_bytes(stored, "rows", state_dict[key], stored.size)
            self._replace_all([[state_dict[key]] for key in keys])
        except (TypeError, ValueError) as error:
            error_msgs.append(str(error))

    def __reduce__(self) -> tuple[Any, ...]:
        build = functools.partial(type(self), self.embedding_specs, self.feature_table_map, **self._options)
        return build, (), self.state_dict()

    def __setstate__(self, state: Mapping[str, Tensor]) -> None:
        self.load_state_dict(state)

    def extra_repr(self) -> str:
        return f"{len(self.embedding_specs)} tables, backend={self.backend!r}"


def _side_by_side(parts: Sequence[Tensor], rows: range) -> Tensor:
    pieces = [part[rows.start : rows.stop].cpu() for part in parts]
    return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]


def _check_bytes(stored: StoredRows, what: str, given: Tensor | None, columns: int) -> None:
    shape, needed = None if given is None else list(given.shape), [stored.rows, columns] if columns else None
    if shape != needed:
        raise ValueError(f"the {what} for table {stored.table!r} have shape {shape}, and must have {needed}")
    if given is not None and given.dtype != torch.uint8:
        raise TypeError(f"the {what} for table {stored.table!r} are {given.dtype}, and must be their bytes as torch.uint8")
