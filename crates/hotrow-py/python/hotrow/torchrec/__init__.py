"""hotrow's tables under TorchRec. Import the sharders from here in place of TorchRec's own."""

from hotrow.torchrec import _release as _release  # isort: skip
from hotrow.torchrec._publishing import save_changes, save_weights
from hotrow.torchrec._sharded import local_tables
from hotrow.torchrec._sharders import EmbeddingBagCollectionSharder, EmbeddingCollectionSharder

__all__ = ["EmbeddingBagCollectionSharder", "EmbeddingCollectionSharder", "local_tables", "save_changes", "save_weights"]
