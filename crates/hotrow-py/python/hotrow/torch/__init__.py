"""hotrow for PyTorch, under PyTorch's names in `nn` and `optim`, and under FBGEMM's here.

Importing it registers the operators in `torch.ops.hotrow`.
"""

from hotrow.torch import _release as _release  # isort: skip
from hotrow.torch import _binning as _binning
from hotrow.torch import _compiled_calibrator as _compiled_calibrator
from hotrow.torch import _select as _select
from hotrow.torch import nn, optim
from hotrow.torch._bags import EmbeddingBags
from hotrow.torch._calibrator import CalibrationReport, Calibrator, ReliabilityRow, Scores
from hotrow.torch._convert import convert
from hotrow.torch._devices import synchronize
from hotrow.torch._enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from hotrow.torch._keys import KeyStats
from hotrow.torch._module import MemoryUse
from hotrow.torch._quantized import IntNBitTableBatchedEmbeddingBagsCodegen
from hotrow.torch._reader import Feature, Reader, load
from hotrow.torch._stats import CacheStats, Stats, StoreStats, TableStats

SplitTableBatchedEmbeddingBagsCodegen = EmbeddingBags
OptimType = EmbOptimType

__all__ = [
    "BoundsCheckMode",
    "CacheAlgorithm",
    "CacheStats",
    "CalibrationReport",
    "Calibrator",
    "ComputeDevice",
    "EmbOptimType",
    "EmbeddingBags",
    "EmbeddingLocation",
    "Feature",
    "IntNBitTableBatchedEmbeddingBagsCodegen",
    "KeyStats",
    "MemoryUse",
    "OptimType",
    "PoolingMode",
    "Reader",
    "ReliabilityRow",
    "Scores",
    "SparseType",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "Stats",
    "StoreStats",
    "TableStats",
    "WeightDecayMode",
    "convert",
    "load",
    "nn",
    "optim",
    "synchronize",
]
