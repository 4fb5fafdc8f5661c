"""Mean pooling of tables whose rows are on several ranks.

Each rank sums its own part of a bag, so the division comes after the exchange. TorchRec's own divisor leaves out grid
shards, and divides tables that need no division.
"""

from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.types import ShardingType
from torchrec.modules.embedding_configs import EmbeddingBagConfig, PoolingType
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

_BY_ROWS = {ShardingType.ROW_WISE.value, ShardingType.TABLE_ROW_WISE.value, ShardingType.GRID_SHARD.value}


class Means:
    def __init__(
        self, configs: list[EmbeddingBagConfig], plan: Any, outputs: list[str], widths: list[int], device: torch.device
    ) -> None:
        feature_of = {
            output: feature
            for config, names in zip(configs, get_embedding_names_by_table(configs))
            if config.pooling == PoolingType.MEAN and plan[config.name].sharding_type in _BY_ROWS
            for output, feature in zip(names, config.feature_names)
        }
        self.features = [*feature_of.values()]
        numbers = {output: number for number, output in enumerate(feature_of)}
        # The other outputs take the column of ones that `divisor` puts last.
        sources = torch.tensor([numbers.get(output, len(numbers)) for output in outputs])
        self._source_of_column = sources.repeat_interleave(torch.tensor(widths)).to(device)

    def divisor(self, batch: KeyedJaggedTensor) -> Tensor:
        """What each element of the pooled output is divided by."""
        lengths = dict(zip(batch.keys(), batch.lengths().split(batch.stride_per_key())))
        if batch.variable_stride_per_key():
            bag_of_sample = dict(zip(*batch.inverse_indices()))
            lengths = {feature: lengths[feature][bag_of_sample[feature]] for feature in self.features}
        columns = [lengths[feature] for feature in self.features]
        return torch.stack([*columns, torch.ones_like(columns[0])], 1).clamp_(min=1)[:, self._source_of_column]
