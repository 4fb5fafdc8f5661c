"""FBGEMM's choices, with its values. Those that hotrow lacks are here so that they can be refused by name."""

from enum import Enum, IntEnum


class EmbeddingLocation(IntEnum):
    """Where a table's rows live."""

    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4


class ComputeDevice(IntEnum):
    """Where the tensors are. `CUDA` also stands for ROCm, as in PyTorch."""

    CPU = 0
    CUDA = 1
    MTIA = 2


class EmbOptimType(Enum):
    """The optimizer that the backward pass applies."""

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
    """How a bag's rows become one."""

    SUM = 0
    MEAN = 1
    NONE = 2


class SparseType(Enum):
    """The type of weights or outputs."""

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
    """How row-wise Adagrad applies `weight_decay`."""

    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class CacheAlgorithm(Enum):
    """Which rows the cache keeps. It changes no result."""

    LRU = 0
    LFU = 1


class BoundsCheckMode(IntEnum):
    """What an id outside its table does."""

    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6
