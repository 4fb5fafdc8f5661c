"""Trains a DLRM under TorchRec, on a click log in Criteo's format or on a generated one. It uses GPUs if there are any.

    torchrun --standalone --nproc-per-node=2 torchrec_dlrm.py [LOG] [--checkpoint FOLDER]

To run it with TorchRec's own tables, import the sharder from `torchrec.distributed.embeddingbag`.
"""

import argparse
import gc
import itertools
import math
import os
import random
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from hotrow.torchrec import EmbeddingBagCollectionSharder
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.types import PlannerError
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

COUNTS, FEATURES, WIDTH = 13, [f"C{number}" for number in range(1, 27)], 16
Sample = tuple[int, list[float], list[int]]


def generated_lines() -> Iterator[str]:
    """An endless log, in which a click depends on the first two tokens."""
    draw = random.Random(1)
    while True:
        tokens = [int(draw.paretovariate(0.5)) for _ in FEATURES]
        is_click = draw.random() < 0.1 + 0.4 * (tokens[0] % 2 + tokens[1] % 2)
        yield "\t".join(map(str, [int(is_click), *(draw.randrange(100) for _ in range(COUNTS)), *tokens]))


def parse(number: int, line: str, rows: int) -> Sample:
    label, *fields = (field.strip() for field in line.split("\t"))
    counts, tokens = fields[:COUNTS], fields[COUNTS:]
    if len(tokens) != len(FEATURES):
        raise ValueError(
            f"line {number} has {1 + len(fields)} fields between tabs, and needs a label, 13 integers and 26 tokens"
        )
    if label not in ("0", "1"):
        raise ValueError(f"line {number} has the label {label!r}, which must be 0 or 1; the log must have no header")
    for each in counts:
        if each and not each.removeprefix("-").isdecimal():
            raise ValueError(f"line {number} has {each!r} where an integer or nothing must be")
    return (
        int(label),
        [math.log1p(max(int(each or 0), 0)) for each in counts],
        [zlib.crc32(each.encode()) % rows for each in tokens],
    )


def batches_of(lines: Iterator[str], steps: range, samples: int, rows: int) -> Iterator[Batch]:
    """This rank's share of each step's samples. A last batch that is not full is left out."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    wanted = itertools.islice(numbered, steps.start * samples, steps.stop * samples)
    while len(whole := list(itertools.islice(wanted, samples))) == samples:
        labels, counts, ids = zip(*(parse(*each, rows) for each in whole[dist.get_rank() :: dist.get_world_size()]))
        values = torch.tensor(ids).t().flatten()
        features = torchrec.KeyedJaggedTensor(FEATURES, values, lengths=torch.ones_like(values, dtype=torch.int32))
        yield Batch(torch.tensor(counts), features, torch.tensor(labels))


def sharded_model(rows: int, samples: int, storage_dir: Path | None, device: torch.device) -> DistributedModelParallel:
    configs = [torchrec.EmbeddingBagConfig(rows, WIDTH, name, feature_names=[name]) for name in FEATURES]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    model = DLRMTrain(DLRM(bags, COUNTS, [64, WIDTH], [64, 1], dense_device=device))
    apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.05})
    sharders = [EmbeddingBagCollectionSharder({"storage_dir": storage_dir} if storage_dir else None)]
    # Under these shardings, row-wise Adagrad's state loads on any number of ranks.
    constraints = {name: ParameterConstraints(sharding_types=["table_wise", "row_wise"]) for name in FEATURES}
    topology = Topology(dist.get_world_size(), device.type, local_world_size=int(os.environ["LOCAL_WORLD_SIZE"]))
    planner = EmbeddingShardingPlanner(topology, samples // dist.get_world_size(), constraints=constraints)
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    return DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)


def train(args: argparse.Namespace, lines: Iterator[str], device: torch.device) -> None:
    torch.manual_seed(1)
    model = sharded_model(args.rows, args.batch, args.storage_dir, device)
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    dense_optimizer = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adagrad(parameters, 0.02, eps=1e-4))
    optimizer, step = CombinedOptimizer([model.fused_optimizer, dense_optimizer]), torch.tensor(0)
    state = {"model": model, "optimizer": optimizer, "step": step}
    if args.checkpoint and (args.checkpoint / ".metadata").exists():
        dcp.load(state, checkpoint_id=args.checkpoint)
    first, pipeline = int(step), TrainPipelineSparseDist(model, optimizer, device)
    batches = batches_of(lines, range(first, first + args.steps), args.batch, args.rows)
    for loss, _, _ in iter(lambda: pipeline.progress(batches), None):
        step += 1
        dist.all_reduce(loss)
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss / dist.get_world_size():.6f}")
    if step == first:
        sys.exit(f"the log has no batch of {args.batch} samples after step {first}")
    if args.checkpoint:
        dcp.save(state, checkpoint_id=args.checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path, nargs="?", help="a label, 13 integers and 26 tokens a line, with tabs between")
    parser.add_argument("--steps", type=int, default=100, help="the most steps to take in this run")
    parser.add_argument("--batch", type=int, default=256, help="the samples of a step, on all the ranks together")
    parser.add_argument("--rows", type=int, default=100_000, help="the rows of each table")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, and to save to at the end")
    parser.add_argument("--storage-dir", type=Path, help="a folder for tables that are too large for memory")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    if min(args.steps, args.batch, args.rows) < 1 or args.batch % int(os.environ["WORLD_SIZE"]):
        parser.error("--steps, --batch and --rows must be at least 1, and --batch a multiple of the number of ranks")
    if args.checkpoint and args.checkpoint.is_file():
        parser.error("--checkpoint must be a folder")
    if args.storage_dir and not args.checkpoint:
        parser.error("--storage-dir needs --checkpoint, which has the dense layers")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(args, args.log.open(encoding="utf-8-sig") if args.log else generated_lines(), device)
    except (OSError, MemoryError, ValueError, PlannerError, dcp.CheckpointException) as error:
        sys.exit(str(error))
    finally:
        # The model would otherwise keep the group's threads running as Python ends, which can abort the process.
        gc.collect()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
