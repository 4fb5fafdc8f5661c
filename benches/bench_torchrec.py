#!/usr/bin/env python3
"""Time a DLRM's step under TorchRec on one rank, with its sharder and with hotrow's; docs/benchmarks.md defines it."""

import argparse
import gc
import json
import re
import tempfile
import time
from itertools import cycle, product
from pathlib import Path
from typing import Any

import hotrow.torchrec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from bench_fbgemm import draw_ids, load, measure
from fbgemm_gpu.split_table_batched_embeddings_ops_training import CacheAlgorithm, OptimType
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, embeddingbag, sharding_plan, train_pipeline
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.optimizers import in_backward_optimizer_filter

# Tables, rows, width and ids in a bag.
MODELS = {"zipf": (8, 4_000_000, 128, 20), "criteo": (26, 2_000_000, 64, 1)}
SAMPLES = 8192, 32768
KERNELS = {"resident": "fused", "cached": "fused_uvm_caching"}
PIPELINES = {
    "sparse-dist": train_pipeline.TrainPipelineSparseDist,
    "prefetch": train_pipeline.PrefetchTrainPipelineSparseDist,
}
LIBRARIES = {"torchrec": embeddingbag, "hotrow": hotrow.torchrec}
WARM_STEPS, STEPS_A_ROUND, BATCHES = 200, 20, 310


def build(
    shape: tuple[int, ...], kernel: str, library: Any, prefetches: bool, device: torch.device
) -> DistributedModelParallel:
    tables, rows, width, _ = shape
    configs = [
        torchrec.EmbeddingBagConfig(rows, width, f"f{number}", feature_names=[f"f{number}"]) for number in range(tables)
    ]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    model = DLRMTrain(DLRM(bags, 13, [512, 256, width], [1024, 1024, 512, 256, 1], dense_device=device))
    # FBGEMM's LFU is its fastest cache, and cannot prefetch.
    cache = {"cache_algorithm": CacheAlgorithm.LFU}
    if prefetches and library is embeddingbag:
        cache = {"cache_algorithm": CacheAlgorithm.LRU, "prefetch_pipeline": True}
    fused = {"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD, "uvm_host_mapped": True, "cache_load_factor": 0.1} | cache
    sharder = library.EmbeddingBagCollectionSharder(fused)
    ways = {config.name: sharding_plan.table_wise(0, compute_kernel=kernel) for config in configs}
    plan = sharding_plan.construct_module_sharding_plan(bags, ways, sharder, 1, 1, device.type)
    plans = ShardingPlan({"model.sparse_arch.embedding_bag_collection": plan})
    return DistributedModelParallel(model, device=device, sharders=[sharder], plan=plans)


def time_steps(model: DistributedModelParallel, shape: tuple[int, ...], samples: int, pipeline_type: Any) -> float:
    (tables, rows, _, bag), device = shape, model.device
    case = {"tables": tables, "rows": rows, "batch": samples, "bag": bag, "alpha": 1.05}
    names, lengths = [f"f{number}" for number in range(tables)], torch.full((tables * samples,), bag, device=device)
    dense, labels = torch.rand(samples, 13, device=device), torch.randint(2, (samples,), device=device)
    features = (torchrec.KeyedJaggedTensor(names, draw_ids(case, device.type), lengths=lengths) for _ in range(BATCHES))
    batches = cycle([Batch(dense, each, labels) for each in features])
    optimizer = torch.optim.SGD([each for _, each in in_backward_optimizer_filter(model.named_parameters())], lr=0.01)
    pipeline = pipeline_type(model, optimizer, device)
    for _ in range(WARM_STEPS):
        pipeline.progress(batches)
    return measure(lambda: pipeline.progress(batches), device.type, STEPS_A_ROUND)["wall_us"]


def time_checkpoint(model: DistributedModelParallel) -> dict[str, float]:
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, call in ("save_s", dcp.save), ("load_s", dcp.load):
            start = time.perf_counter()
            call({"model": model, "optimizer": model.fused_optimizer}, checkpoint_id=folder)
            seconds[name] = time.perf_counter() - start
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the variants whose name matches")
    parser.add_argument("--checkpoint", action="store_true", help="also time a save and a load, in the temporary folder")
    parser.add_argument("--out", type=Path)
    args, device, results = parser.parse_args(), torch.device("cuda:0"), {}
    load("hotrow")
    torch.backends.cuda.matmul.allow_tf32 = True
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    for name, samples, home, pipeline, library in product(MODELS, SAMPLES, KERNELS, PIPELINES, LIBRARIES):
        if re.search(args.only, label := f"torchrec-{name}-{samples}/{home}-{pipeline}-{library}"):
            torch.manual_seed(5)
            start = time.perf_counter()
            model = build(MODELS[name], KERNELS[home], LIBRARIES[library], pipeline == "prefetch", device)
            figures = {"build_s": time.perf_counter() - start}
            figures["wall_us"] = time_steps(model, MODELS[name], samples, PIPELINES[pipeline])
            figures |= time_checkpoint(model) if args.checkpoint else {}
            results[label] = {key: round(value, 1) for key, value in figures.items()}
            print(f"{label:56}", *(f"{key}={value}" for key, value in results[label].items()), flush=True)
            del model
            gc.collect()
            torch.cuda.empty_cache()
    if args.out:
        args.out.write_text(json.dumps({"results": results}, indent=1) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
