"""FBGEMM's enums, with its values. Members that hotrow does not support are here so that the error can name them."""

from enum import Enum, IntEnum


class EmbeddingLocation(IntEnum):
    """Where a table's rows live.

    - `DEVICE`: in device memory.
    - `MANAGED_CACHING`: in host memory, or on disk if there is a `storage_dir`, behind a cache on the device.
    - `MANAGED`: in host memory. The table shares the cache, and adds nothing to its size.
    - `HOST`: in host memory, behind the cache if the backend is a GPU.

    `MTIA` is not supported.
    """

    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4


class ComputeDevice(IntEnum):
    """Where a module's input and output tensors are. `CUDA` also stands for ROCm, as in PyTorch. `MTIA` is not supported."""

    CPU = 0
    CUDA = 1
    MTIA = 2


class EmbOptimType(Enum):
    """The optimizer that the backward pass applies.

    hotrow supports `EXACT_SGD`, `EXACT_ADAGRAD`, `EXACT_ROWWISE_ADAGRAD`, `ADAM` and `PARTIAL_ROWWISE_ADAM`.
    """

    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    NONE = "none"


class PoolingMode(IntEnum):
    """How a bag's rows are combined into one. `NONE` returns a row for each id."""

    SUM = 0
    MEAN = 1
    NONE = 2


class SparseType(Enum):
    """The type of weights or outputs. hotrow supports `FP32`, `FP16` and `BF16`, and serves weights of `INT8` and `INT4`."""

    FP32 = "fp32"
    FP16 = "fp16"
    FP8 = "fp8"
    NFP8 = "nfp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    MX4 = "mx4"


class WeightDecayMode(IntEnum):
    """How row-wise Adagrad applies `weight_decay`. hotrow supports `NONE`, `L2` and `DECOUPLE`."""

    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class CacheAlgorithm(Enum):
    """Whether the cache keeps the most recently or the most frequently used rows. It changes no result."""

    LRU = 0
    LFU = 1


class BoundsCheckMode(IntEnum):
    """What happens to an id that is outside its table.

    - `FATAL`, `NONE`: the batch changes no row, and `ValueError` is raised.
    - `IGNORE`: the id reads as zeros and trains nothing. `EmbeddingBags.skipped_ids` counts it.
    - `WARNING`: like `IGNORE`, with a `RuntimeWarning`.

    The `V2_` modes are the same as those without the prefix.
    """

    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6
