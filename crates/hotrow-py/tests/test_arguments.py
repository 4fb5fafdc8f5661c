"""The arguments of `EmbeddingBags`: FBGEMM's defaults, hotrow's own, and those that it refuses."""

import dataclasses
import importlib
import inspect

import hotrow.torch as ht
import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from support import Location, bags, batch_of, patterned, same

CPU = torch.device("cpu")
ENUMS = "EmbeddingLocation ComputeDevice OptimType PoolingMode SparseType WeightDecayMode CacheAlgorithm BoundsCheckMode"


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


@pytest.mark.parametrize("name", ENUMS.split())
def test_an_enum_is_fbgemms(name):
    ours, theirs = ({member.name: member.value for member in getattr(library, name)} for library in (ht, fbgemm))
    assert ours == theirs


def test_every_argument_of_fbgemm_is_known_and_defaults_alike():
    theirs = fbgemm.SplitTableBatchedEmbeddingBagsCodegen
    module = patterned(CPU, **defaults(theirs.__init__))
    assert module(*batch_of(CPU, [1]), **defaults(theirs.forward)).tolist() == [[10, 11, 12, 13]]
    ours, theirs = defaults(ht.SplitTableBatchedEmbeddingBagsCodegen.__init__), defaults(theirs.__init__)
    assert [name for name in ours if name in theirs and repr(ours[name]) != repr(theirs[name])] == [
        "cache_algorithm",
        "bounds_check_mode",
    ]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"optimizer": ht.EmbOptimType.LAMB}, NotImplementedError, "EmbOptimType.LAMB"),
        ({"weights_precision": ht.SparseType.INT8}, NotImplementedError, "INT8 for `weights_precision`"),
        ({"output_dtype": ht.SparseType.INT8}, NotImplementedError, "INT8 for `output_dtype`"),
        ({"cache_precision": ht.SparseType.FP16}, NotImplementedError, "`cache_precision`"),
        ({"weight_decay_mode": ht.WeightDecayMode.COWCLIP}, NotImplementedError, "COWCLIP"),
        ({"location": Location.MTIA}, NotImplementedError, "MTIA"),
        ({"enforce_hbm": True}, NotImplementedError, "`enforce_hbm`"),
        ({"global_weight_decay": object()}, NotImplementedError, "`global_weight_decay`"),
        ({"device": "meta"}, NotImplementedError, "meta"),
        ({"learning_rat": 0.1}, TypeError, "`learning_rat`"),
        ({"cache_bytes": 1.5}, TypeError, "`cache_bytes`"),
        ({"optimizer": "adamw"}, ValueError, "`optimizer` is 'adamw'"),
        ({"learning_rate": -1}, ValueError, "learning rate"),
        ({"cache_load_factor": 1.5}, ValueError, "`cache_load_factor`"),
        ({"cache_bytes": -1}, ValueError, "`cache_bytes` is -1"),
        ({"cache_bytes": 1, "cache_sets": 1}, ValueError, "cannot both"),
        ({"feature_table_map": [0, 1]}, ValueError, "`feature_table_map` has 1"),
        ({"feature_table_map": []}, ValueError, "`feature_table_map` is empty"),
        ({"table_names": []}, ValueError, "`table_names`"),
        ({"is_qr_tbe": True}, NotImplementedError, "`is_qr_tbe`"),
        ({"backend": "opencl"}, ValueError, "opencl"),
        ({"shapes": []}, ValueError, "`embedding_specs` is empty"),
        ({"shapes": [(0, 4)]}, ValueError, "0 rows"),
        ({"shapes": [(2**44, 64)], "cache_bytes": 0}, MemoryError, "table0"),
    ],
)
def test_the_rest_is_refused_by_name(options, kind, message):
    with pytest.raises(kind, match=message):
        bags(CPU, **{"shapes": [(8, 4)], **options})


def test_the_new_arguments_of_fbgemm_1_9_are_taken_at_their_defaults():
    module = patterned(CPU, is_qr_tbe=False, preallocated_host_buffers=None, ar_alpha=0.0, ema_beta=0.99, min_shrinkage=0.1)
    assert module(*batch_of(CPU, [1])).tolist() == [[10, 11, 12, 13]]


def test_what_torchrec_and_fbgemms_tests_pass_and_read():
    switches = dataclasses.make_dataclass("Switches", [("is_on", bool, False)])
    module = patterned(
        CPU, [(8, 4), (3, 2)], feature_table_map=[1, 0, 1], extra_optimizer_config=switches(), embedding_shard_info=[()]
    )
    module(*batch_of(CPU, [1], [], []), hash_zch_identities=torch.ones(1)).sum().backward()
    assert (module.dims, module.D_offsets.tolist(), module.iter.tolist()) == ([4, 2], [0, 2, 6, 8], [1])
    with pytest.raises(NotImplementedError, match="extra_optimizer_config"):
        patterned(CPU, extra_optimizer_config=switches(True))


def test_a_pytorch_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.4.1+cu121")
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.5 or later, and this is 2\.4\.1"):
        importlib.reload(ht._release)


def test_initial_weights_follow_pytorchs_seed_and_a_store_keeps_its_own(device, tmp_path):
    def weights(**options):
        return bags(device, [(8, 4)], initial_bound=1, **options).get_weights(0)

    torch.manual_seed(5)
    first, second, stored = weights(), weights(), weights(storage_dir=tmp_path)
    assert not first.equal(second)
    torch.manual_seed(5)
    same([weights(), weights(storage_dir=tmp_path)], [first, stored])
    generator = torch.get_rng_state()
    same(weights(seed=3), weights(seed=3))
    bags(device, [(8, 4)])
    same(torch.get_rng_state(), generator)


def test_methods_refuse_by_name_too():
    module = patterned(CPU)
    for call, name in [
        (lambda: module(*batch_of(CPU, [1]), vbe_output=torch.zeros(4)), "vbe_output"),
        (lambda: module.update_hyper_parameters({"lr": 0.5, "eps": 0.1}), "eps"),
        (lambda: module.get_uvm_cache_stats(use_local_cache=True), "use_local_cache"),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            call()
    assert module.get_learning_rate() == 1
    module.update_hyper_parameters({"lr": 0.5})
    assert module.get_learning_rate() == 0.5


@pytest.mark.parametrize("name", ["weight_decay", "max_norm"])
def test_a_setting_without_effect_is_pointed_out(name):
    with pytest.warns(UserWarning, match=f"`{name}` has no effect"):
        bags(CPU, [(8, 4)], **{name: 0.1})


def test_the_argument_goes_before_the_variable_and_that_before_the_device(monkeypatch):
    assert bags(CPU, [(8, 4)]).backend == "cpu"
    monkeypatch.setenv("HOTROW_BACKEND", "opencl")
    assert bags(torch.device("cuda"), [(8, 4)], backend="cpu").backend == "cpu"
    with pytest.raises(ValueError, match="opencl"):
        bags(CPU, [(8, 4)])
