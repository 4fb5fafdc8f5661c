"""Translating FBGEMM's arguments into the native module's settings. An unsupported argument raises, with its name."""

import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from enum import Enum
from typing import TypeAlias, TypeVar

import torch

from hotrow.torch._enums import BoundsCheckMode, ComputeDevice, EmbeddingLocation, EmbOptimType, SparseType, WeightDecayMode

Spec: TypeAlias = tuple[int | None, int, EmbeddingLocation, ComputeDevice]
Choice = TypeVar("Choice", bound=Enum)

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Each optimizer's moments in FBGEMM's order: hotrow's name, `torch.optim`'s name, and whether a row has just one value.
MOMENTS: dict[str, list[tuple[str, str, bool]]] = {
    "exact_sgd": [],
    "exact_adagrad": [("second_moment", "sum", False)],
    "exact_rowwise_adagrad": [("second_moment", "sum", True)],
    "adam": [("first_moment", "exp_avg", False), ("second_moment", "exp_avg_sq", False)],
    "sparse_adam": [("first_moment", "exp_avg", False), ("second_moment", "exp_avg_sq", False)],
    "partial_rowwise_adam": [("first_moment", "exp_avg", False), ("second_moment", "exp_avg_sq", True)],
}

# FBGEMM's arguments that are ignored, because they would change nothing that a caller of hotrow could see.
_IGNORED = {
    "ar_alpha",
    "ema_beta",
    "embedding_shard_info",
    "embedding_table_index_type",
    "embedding_table_offset_type",
    "eta",
    "gather_uvm_cache_stats",
    "hash_zch_identities",
    "hash_zch_runtime_meta",
    "min_shrinkage",
    "momentum",
    "prefetch_pipeline",
    "uvm_host_mapped",
}
# FBGEMM's arguments that are accepted only as `None`, `False` or 0.
_UNSUPPORTED = {
    "cache_reserved_memory",
    "cache_sets",
    "counter_based_regularization",
    "cowclip_regularization",
    "emainplace_mode",
    "enable_raw_embedding_streaming",
    "enforce_hbm",
    "ensemble_mode",
    "extra_optimizer_config",
    "global_weight_decay",
    "index_remapping",
    "is_qr_tbe",
    "multipass_prefetch_config",
    "optimizer_state_dtypes",
    "preallocated_host_buffers",
    "record_cache_metrics",
    "res_params",
    "stats_reporter_config",
    "tbe_input_multiplexer_config",
    "use_experimental_tbe",
    "use_local_cache",
    "uvm_non_rowwise_momentum",
    "vbe_output",
    "vbe_output_offsets",
}


# Pickled modules refer to these classes and their fields by name, and the native module reads the fields.
@dataclass(frozen=True)
class Initial:
    """The initial weights of a shard: those of the whole `table`, from a row and a column on."""

    table: str
    first_row: int
    first_column: int
    # The bound of uniform weights, or the standard deviation of normal ones.
    spread: float
    is_normal: bool


@dataclass(frozen=True)
class KeyRules:
    admit_after: int | None = None
    expire_after: int | None = None
    max_keys: int | None = None
    expected_keys: int | None = None


@dataclass(frozen=True)
class TableSettings:
    name: str
    # 0 if it is keyed.
    rows: int
    width: int
    placement: str
    cached_share: float
    initial: Initial | None = None
    # Set if it is keyed.
    keys: KeyRules | None = None

    @staticmethod
    def of(name: str, rows: int | None, width: int, placement: str, cached_share: float) -> "TableSettings":
        return TableSettings(name, rows or 0, width, placement, cached_share, keys=KeyRules() if rows is None else None)

    @property
    def planned_rows(self) -> int | None:
        """The rows that it has or is expected to come to, if that is known."""
        return self.rows if self.keys is None else self.keys.expected_keys or self.keys.max_keys


@dataclass(frozen=True)
class OptimizerSettings:
    name: str
    learning_rate: float
    epsilon: float
    betas: tuple[float, float]
    l2: float
    decay: float
    max_norm: float


@dataclass(frozen=True)
class Settings:
    tables: list[TableSettings]
    features: list[int]
    precision: str
    initial_bound: float
    pooling: str
    optimizer: OptimizerSettings
    max_gradient: float | None
    stochastic_rounding: bool
    skips_bad_ids: bool
    is_lru: bool
    cache_bytes: int | None
    host_cache_bytes: int
    store: str | None
    seed: int | None
    # The seed for new tables when `seed` is `None`. A store that is reopened keeps its own.
    drawn_seed: int | None = None
    allows_padding: bool = False
    overwrites_store: bool = False
    # Whether the tables are one rank's shards, whose keys must age in every step.
    is_shard: bool = False
    # Whether it is the one table of a module of `hotrow.torch.nn`. Its weights then start normal, with `initial_bound` as
    # their standard deviation. The fields below are for such a table.
    is_nn: bool = False
    # Whether the table's placement is chosen afresh whenever it is built.
    chooses_placement: bool = False
    # Whether the table has no optimizer yet, and so takes whichever state its store has.
    takes_stored_optimizer: bool = False
    padding_id: int | None = None
    # Whether the module takes a maximum or a mean of what the tables give it, which a reader of its files would not.
    is_pooled_further: bool = False


def precision_of(dtype: torch.dtype, name: str = "dtype") -> str:
    for precision, known in DTYPES.items():
        if dtype == known:
            return precision
    raise NotImplementedError(f"hotrow does not support {dtype} for `{name}`; it has float32, float16 and bfloat16")


def row_bytes(width: int, precision: str, optimizer: str) -> int:
    """The bytes of a row's weights and moments."""
    state = sum(1 if is_rowwise else width for _, _, is_rowwise in MOMENTS[optimizer])
    return width * DTYPES[precision].itemsize + state * torch.float32.itemsize


def cached_row_bytes(width: int, precision: str, optimizer: str) -> int:
    """What a row adds to a cache that is sized as FBGEMM's is, which holds no state. At most one float of that counts."""
    return min(row_bytes(width, precision, optimizer), row_bytes(width, precision, "exact_rowwise_adagrad"))


def stored_bytes(settings: Settings) -> int | None:
    """The bytes of all the weights and moments, unless a keyed table may grow to any size."""
    rows = [table.planned_rows for table in settings.tables]
    sizes = (row_bytes(table.width, settings.precision, settings.optimizer.name) for table in settings.tables)
    return None if None in rows else sum((count or 0) * size for count, size in zip(rows, sizes))


def draw_seed() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def not_negative(name: str, value: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` is {value!r}, and must be an integer") from None
    if not 0 <= number < 2**64:
        raise ValueError(f"`{name}` is {number}, and must be at least 0 and below 2**64")
    return number


def _is_off(value: object) -> bool:
    return value is None or (isinstance(value, bool | int | float) and value == 0)


def refuse_unsupported(arguments: Mapping[str, object]) -> None:
    for name, value in arguments.items():
        if name in _IGNORED:
            continue
        if name not in _UNSUPPORTED:
            raise TypeError(f"unexpected keyword argument `{name}`")
        switches = vars(value).values() if name == "extra_optimizer_config" and is_dataclass(value) else [value]
        if not all(map(_is_off, switches)):
            raise NotImplementedError(f"hotrow does not support `{name}`")


def choice(name: str, value: object, kind: type[Choice], supported: Sequence[str] = ()) -> Choice:
    """Returns the member of `kind` that `value` stands for. It may be a member of FBGEMM's own enum, or a member's value."""
    try:
        member = kind[value.name] if isinstance(value, Enum) else kind(value)
    except (KeyError, ValueError):
        members = [each for each in kind if not supported or each.name.lower() in supported]
        listed = ", ".join(repr(each.value) if isinstance(each.value, str) else each.name for each in members)
        raise ValueError(f"`{name}` is {value!r}, and must be a member of {kind.__name__}: {listed}") from None
    if supported and member.name.lower() not in supported:
        others = ", ".join(supported).upper()
        raise NotImplementedError(f"hotrow does not support {kind.__name__}.{member.name} for `{name}`; it has {others}")
    return member


def float_type(name: str, value: SparseType) -> str:
    return choice(name, value, SparseType, list(DTYPES)).name.lower()


def skips_bad_ids(mode: BoundsCheckMode) -> bool:
    return mode.name.endswith(("WARNING", "IGNORE"))


def checked_specs(specs: Sequence[Spec]) -> list[Spec]:
    if not specs:
        raise ValueError("`embedding_specs` is empty")
    checked: list[Spec] = []
    for number, spec in enumerate(specs):
        name = f"embedding_specs[{number}]"
        if len(spec) != 4:
            raise ValueError(f"`{name}` must be (rows, dim, EmbeddingLocation, ComputeDevice)")
        location = choice(name, spec[2], EmbeddingLocation, ["device", "managed", "managed_caching", "host"])
        compute = choice(name, spec[3], ComputeDevice, ["cpu", "cuda"])
        rows = None if spec[0] is None else not_negative(f"{name}[0]", spec[0])
        checked.append((rows, not_negative(f"{name}[1]", spec[1]), location, compute))
    if len({spec[3] for spec in checked}) > 1:
        raise ValueError("all of `embedding_specs` must have one ComputeDevice")
    return checked


def tables_of(
    specs: list[Spec], names: Sequence[str] | None, backend: str, load_factor: float, has_store: bool
) -> list[TableSettings]:
    names = [f"table{number}" for number in range(len(specs))] if names is None else names
    if len(names) != len(specs):
        raise ValueError(f"there are {len(names)} `table_names` for {len(specs)} tables")
    if not 0 <= load_factor <= 1:
        raise ValueError(f"`cache_load_factor` is {load_factor}, and must be from 0 to 1")
    homes = {
        EmbeddingLocation.DEVICE: ("device", 0.0),
        EmbeddingLocation.MANAGED: ("host", 0.0),
        EmbeddingLocation.MANAGED_CACHING: ("disk" if has_store else "host", load_factor),
        EmbeddingLocation.HOST: ("device", 0.0) if backend == "cpu" else ("host", load_factor),
    }
    return [TableSettings.of(name, rows, width, *homes[location]) for name, (rows, width, location, _) in zip(names, specs)]


def cache_bytes_of(
    tables: list[TableSettings], precision: str, optimizer: OptimizerSettings, cache_bytes: int | None, sets: int
) -> int | None:
    """The cache's budget in bytes, or `None` if it follows from `cache_load_factor`."""
    if cache_bytes is not None and sets:
        raise ValueError("`cache_bytes` and `cache_sets` cannot both be given")
    if not not_negative("cache_sets", sets):
        return None if cache_bytes is None else not_negative("cache_bytes", cache_bytes)
    width = max((table.width for table in tables if table.placement != "device"), default=0)
    # A set of FBGEMM's has a way for each lane of a wave, which it takes to be 64 on any ROCm build.
    ways = 32 if torch.version.hip is None else 64
    return sets * ways * cached_row_bytes(width, precision, optimizer.name)


def optimizer_name(kind: EmbOptimType) -> str:
    return choice("optimizer", kind, EmbOptimType, [name for name in MOMENTS if name != "sparse_adam"]).name.lower()


def optimizer_of(
    kind: EmbOptimType,
    learning_rate: float,
    epsilon: float,
    betas: tuple[float, float],
    weight_decay: float,
    mode: WeightDecayMode,
    max_norm: float,
) -> OptimizerSettings:
    name = optimizer_name(kind)
    mode = choice("weight_decay_mode", mode, WeightDecayMode, ["none", "l2", "decouple"])
    is_rowwise_adagrad = name == "exact_rowwise_adagrad"
    l2 = weight_decay if is_rowwise_adagrad and mode == WeightDecayMode.L2 else 0.0
    decay = weight_decay if name.endswith("adam") or (is_rowwise_adagrad and mode == WeightDecayMode.DECOUPLE) else 0.0
    used_norm = max_norm if is_rowwise_adagrad else 0.0
    for argument, given, used in ("weight_decay", weight_decay, l2 or decay), ("max_norm", max_norm, used_norm):
        if given and not used:
            settings = f"{name.upper()} and WeightDecayMode.{mode.name}"
            warnings.warn(f"`{argument}` has no effect with {settings}, as in FBGEMM", stacklevel=3)
    return OptimizerSettings(name, learning_rate, epsilon, betas, l2, decay, used_norm)


# The native module reads these fields.
@dataclass(frozen=True)
class LoadSettings:
    skips_extra_tables: bool = False
    keeps_missing_tables: bool = False
    resets_optimizer: bool = False
    is_frozen: bool = False
    renamed: Sequence[tuple[str, str]] = ()
