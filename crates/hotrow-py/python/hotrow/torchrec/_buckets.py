"""Keyed tables under TorchRec, which knows only tables of numbered rows.

Each of a keyed table's `num_embeddings` rows is taken as a *bucket*, which holds the keys that hash to it. TorchRec then
shards the buckets as it would rows, and sends each key where its bucket is.
"""

import torch
from torch import Tensor, nn
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

# The only shardings that a keyed table can have.
SHARDINGS = "table_wise", "row_wise"
_ODD_FACTOR = 0x9E3779B97F4A7C15 - 2**64
_LOW_WORD = 2**32 - 1


def buckets_of(keys: Tensor, buckets: int | Tensor) -> Tensor:
    """Checkpoints depend on this function, so its results must never change."""
    hashed = keys * _ODD_FACTOR
    hashed = (hashed ^ (hashed >> 32 & _LOW_WORD)) * _ODD_FACTOR
    return (hashed >> 16 & 2**48 - 1) % buckets


def _with_values(features: KeyedJaggedTensor, values: Tensor) -> KeyedJaggedTensor:
    changed = features.__class__.__new__(features.__class__)
    vars(changed).update(vars(features), _values=values, _jt_dict=None)
    return changed


def route_by_bucket(exchange: nn.Module, buckets: list[int], device: torch.device) -> None:
    """Has a row-wise exchange of ids send keys whole. `buckets` has each feature's, or 0 if its table is not keyed."""
    buckets_of_feature = torch.tensor(buckets, device=device)
    withheld: list[tuple[Tensor, Tensor | None]] = []

    def give_buckets(_: nn.Module, arguments: tuple[KeyedJaggedTensor]) -> KeyedJaggedTensor:
        [features] = arguments
        keys, sizes = features.values().long(), features.stride_per_key()
        lengths = (
            torch.stack([each.sum() for each in features.lengths().split(sizes)])
            if len({*sizes}) > 1
            else features.lengths().view(len(sizes), -1).sum(1)
        )
        # Ids after the last bag are sent nowhere, so any feature will do for them.
        feature = torch.bucketize(torch.arange(len(keys), device=keys.device), lengths.cumsum(0)[:-1], right=True)
        is_keyed = (own := buckets_of_feature[feature]) > 0
        withheld[:] = [(keys, None if all(buckets) else is_keyed)]
        return _with_values(features, torch.where(is_keyed, buckets_of(keys, own.clamp(min=1)), keys))

    def put_keys_back(_: nn.Module, arguments: tuple[KeyedJaggedTensor]) -> None:
        (keys, is_keyed), sent = withheld.pop(), arguments[0].values()
        places = exchange.unbucketize_permute_tensor
        assert isinstance(places, Tensor)
        sent[places] = keys if is_keyed is None else torch.where(is_keyed, keys, sent[places])

    # Only the exchange of a sequence says where each id has gone.
    vars(exchange)["_is_sequence"] = True
    exchange.register_forward_pre_hook(give_buckets)
    exchange.get_submodule("_dist").register_forward_pre_hook(put_keys_back)
