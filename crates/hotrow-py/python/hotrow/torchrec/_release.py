"""Refuses a TorchRec whose internals are not those that this package builds on."""

import importlib.metadata
import inspect
import pkgutil
import warnings

import torchrec  # noqa: F401

TESTED = "1.6.1", "1.9.2"
_KERNEL = "config pg device"
_SHARDED = "module table_name_to_parameter_sharding env fused_params device qcomm_codecs_registry module_fqn"
_COLLECTIONS = "embeddingbag.ShardedEmbeddingBagCollection", "embedding.ShardedEmbeddingCollection"
# What is called or replaced in `torchrec.distributed`, and the parameters that it must have.
_INTERNALS = {
    "batched_embedding_kernel.BaseBatchedEmbedding": _KERNEL,
    "batched_embedding_kernel.BaseBatchedEmbeddingBag": f"{_KERNEL} sharding_type",
    "batched_embedding_kernel.EmbeddingFusedOptimizer": "config emb_module pg create_for_table param_weight_for_table",
    "embedding_lookup.GroupedEmbeddingsLookup": "grouped_configs pg device env",
    "embedding_lookup.GroupedEmbeddingsLookup._create_embedding_kernel": _KERNEL,
    "embedding_lookup.GroupedPooledEmbeddingsLookup": "grouped_configs pg device sharding_type env",
    "embedding_lookup.GroupedPooledEmbeddingsLookup._create_embedding_kernel": f"{_KERNEL} sharding_type",
    "embedding_lookup.GroupedPooledEmbeddingsLookup._forward": "features_by_group",
    "embedding_lookup.GroupedPooledEmbeddingsLookup._forward_with_vbe_merging": "features_by_group",
    "embedding_lookup.GroupedPooledEmbeddingsLookup._merge_variable_batch_embeddings": "embeddings splits",
    "embedding_lookup.GroupedPooledEmbeddingsLookup._vbe_splits": "features_by_group",
    "embedding_sharding._set_sharding_context_intra_a2a": "tensors_awaitables ctx",
    "embeddingbag._apply_mean_pooling": "divisor",
    "embeddingbag.ShardedEmbeddingBagCollection._init_mean_pooling_callback": "",
    "planner.enumerators.EmbeddingEnumerator.populate_estimates": "sharding_options",
    "sharding.rw_sharding.RwSparseFeaturesDist": "is_sequence",
    **{f"{name}._create_input_dist": "" for name in _COLLECTIONS},
    **dict.fromkeys(_COLLECTIONS, _SHARDED),
    **{f"{name}._create_lookups": "" for name in _COLLECTIONS},
    **{f"{name}._initialize_torch_state": "" for name in _COLLECTIONS},
    **{f"{name}._pre_load_state_dict_hook": "state_dict prefix" for name in _COLLECTIONS},
}
RELEASE = importlib.metadata.version("torchrec").partition("+")[0]
_LISTED = " and ".join(TESTED)


def changed(what: str) -> str:
    return f"hotrow relies on {what}, which TorchRec {RELEASE} lacks; it was tested with {_LISTED}"


def check_internals() -> None:
    for path, parameters in _INTERNALS.items():
        name = f"torchrec.distributed.{path}"
        try:
            found = inspect.signature(pkgutil.resolve_name(name)).parameters
        except (AttributeError, ImportError) as error:
            raise ImportError(changed(f"`{name}`")) from error
        for parameter in sorted({*parameters.split()} - found.keys()):
            raise ImportError(changed(f"the parameter `{parameter}` of `{name}`"))


check_internals()
if RELEASE not in TESTED:
    warnings.warn(f"hotrow was tested with TorchRec {_LISTED}, and this is {RELEASE}", stacklevel=2)
