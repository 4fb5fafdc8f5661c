"""What TorchRec's planner makes of hotrow's sharders."""

import hotrow.torchrec as hr
import pytest
import torch
from sharded import ADAM, ROWWISE, WIDTH, Job, Model, draw_batch, one_rank
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import PlannerError
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
GIB = 1 << 30


def kernel_for(weight_bytes, fused=ROWWISE, **options):
    """The kernel that a table gets on four GPUs of 16 GiB, each with 64 GiB of host memory."""
    planner = EmbeddingShardingPlanner(Topology(4, "cuda", hbm_cap=16 * GIB, ddr_cap=64 * GIB), batch_size=512)
    plan = planner.plan(Model(rows={"a": weight_bytes // (4 * WIDTH)}), [hr.EmbeddingBagCollectionSharder(fused, **options)])
    return plan.plan["sparse"]["a"].compute_kernel


def test_tables_larger_than_the_gpus_or_the_hosts_get_a_plan(tmp_path):
    assert kernel_for(30 * GIB) == "fused"
    assert kernel_for(30 * GIB, ADAM) == kernel_for(200 * GIB) == "fused_uvm_caching"
    with pytest.raises(PlannerError):
        kernel_for(300 * GIB)
    for weight_bytes in 300 * GIB, 2**50:
        assert kernel_for(weight_bytes, storage_dir=tmp_path) == "fused_uvm_caching"
    assert not [*tmp_path.iterdir()]


def test_a_sharder_that_wraps_hotrows_gets_its_estimates(tmp_path):
    bags = Model(is_weighted=True, rows={"b": 2**40}).sparse
    processed = FeatureProcessedEmbeddingBagCollection(bags, {"b": PositionWeightedModule(4)})
    sharder = FeatureProcessedEmbeddingBagCollectionSharder(hr.EmbeddingBagCollectionSharder(storage_dir=tmp_path))
    plan = EmbeddingShardingPlanner(Topology(2, "cuda")).plan(processed, [sharder])
    assert plan.plan[""]["b"].compute_kernel == "fused_uvm_caching"


def test_a_vast_table_trains_under_the_default_plan(device, tmp_path):
    rows = {"a": 2**40, "b": 37}
    with one_rank(device):
        sharder = hr.EmbeddingBagCollectionSharder(ROWWISE | {"storage_dir": tmp_path, "cache_bytes": 1 << 20})
        model = DistributedModelParallel(Model(rows=rows), device=device, sharders=[sharder])
        batch, losses = draw_batch(0, rows).to(device), []
        for _ in range(2):
            loss, detached = model(batch)
            loss.backward()
            losses.append(detached)
        assert losses[1] < losses[0] and hr.local_tables(model)


@pytest.mark.parametrize("kernel", ["fused", "fused_uvm_caching"])
def test_the_estimate_is_what_the_tables_take(device, kernel):
    model, on_gpu = {"rows": {"a": 100_000}}, device.type == "cuda"
    # On the CPU, the planner has no other kernel.
    kernel = kernel if on_gpu else "fused"
    constraints = {"a": ParameterConstraints(["table_wise"], [kernel], pooling_factors=[1.5, 1.5])}
    [option] = EmbeddingEnumerator(Topology(1, device.type), 100, constraints).enumerate(
        Model(**model), [hr.EmbeddingBagCollectionSharder(ADAM)]
    )
    with one_rank(device):
        job = Job("table_wise", model, False, kernel=kernel, device=device, fused=ADAM)
        job.train(range(2), samples=100)
        used, estimate = job.tables[0].memory_use(), option.shards[0].storage
    found = [used.device_bytes, used.host_bytes] if on_gpu else [0, used.device_bytes + used.host_bytes]
    torch.testing.assert_close([estimate.hbm, estimate.ddr], found, rtol=0.1, atol=4 << 20)
