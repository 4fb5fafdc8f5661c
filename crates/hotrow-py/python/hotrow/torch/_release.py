"""Refuses a PyTorch that is too old, before anything is imported from inside it."""

import torch
from torch.torch_version import TorchVersion

OLDEST = "2.5"

if TorchVersion(torch.__version__) < OLDEST:
    raise ImportError(f"hotrow needs PyTorch {OLDEST} or later, and this is {torch.__version__}")
