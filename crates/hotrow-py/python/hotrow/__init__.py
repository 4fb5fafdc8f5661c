"""Embedding tables larger than GPU memory, on any vendor's GPU. `hotrow.torch` has them for PyTorch.

`hotrow.torchrec` has them for TorchRec.
"""

from hotrow import _native

__all__ = ["__version__"]
__version__ = _native.VERSION
