"""A small model under TorchRec, which takes hotrow's sharders or TorchRec's own."""

import contextlib
import os

import hotrow.torchrec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.datasets import utils
from torchrec.distributed import DistributedModelParallel, embedding, embeddingbag
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

CPU = torch.device("cpu")
ROWS, FEATURES = {"a": 50, "b": 37, "c": 4}, {"a": ["a1", "a2"], "b": ["b"], "c": ["c"]}
# The sharding of each table in turn.
MIXED = "row_wise", "table_wise", "data_parallel"
# TorchRec gives a grid at least 128 columns on each host.
WIDTH, SAMPLES = 256, 6
SHARDINGS = "table_wise", "column_wise", "row_wise", "table_row_wise", "grid_shard"
# Without table "c", which is data-parallel when the shardings are mixed. For sequences, FBGEMM lacks that on the CPU.
SEQUENCES = {"is_pooled": False, "rows": {"a": 50, "b": 4}}
# One of four ranks gets an empty row-wise shard. On the CPU, FBGEMM's backward pass fails on such a shard now and then.
TINY = {"rows": ROWS | {"c": 3}}
ADAGRAD = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.005, "eps": 1e-3}
ROWWISE = ADAGRAD | {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
ADAM = ADAGRAD | {"optimizer": EmbOptimType.ADAM}


@contextlib.contextmanager
def one_rank(device):
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


class Batch(utils.Batch):
    def to(self, *arguments, **options):
        return Batch(**vars(super().to(*arguments, **options)))

    def record_stream(self, stream):
        """The prefetching pipeline calls this on the CPU too."""
        if self.labels.is_cuda:
            super().record_stream(stream)


class Model(torch.nn.Module):
    def __init__(self, is_pooled=True, is_weighted=False, rows=ROWS, tables_device="meta", **config):
        super().__init__()
        kind = torchrec.EmbeddingBagConfig if is_pooled else torchrec.EmbeddingConfig
        configs = [kind(rows[name], WIDTH, name, feature_names=FEATURES[name], **config) for name in rows]
        place = {"device": torch.device(tables_device)}
        self.sparse = (
            torchrec.EmbeddingBagCollection(configs, is_weighted, **place)
            if is_pooled
            else torchrec.EmbeddingCollection(configs, **place)
        )
        self.is_pooled, self.features = is_pooled, [feature for name in rows for feature in FEATURES[name]]
        self.rows, self.is_weighted = rows, is_weighted
        self.dense = torch.nn.Linear(WIDTH * len(self.features), 1)

    def forward(self, batch):
        found = self.sparse(batch.sparse_features)
        rows = [found[name] if self.is_pooled else _sum_of_bags(found[name]) for name in self.features]
        loss = (self.dense(torch.cat(rows, 1).float().tanh()).squeeze(1) - batch.labels).square().mean()
        return loss, loss.detach()


@torch.fx.wrap
def _sum_of_bags(jagged):
    return torch.segment_reduce(jagged.values(), "sum", lengths=jagged.lengths().long())


def _way(sharding, number):
    """How to shard the `number`th table. Several ranks are on two hosts."""
    ranks = dist.get_world_size()
    hosts = min(ranks, 2)
    return {
        "table_wise": plans.table_wise(number % ranks),
        # With fewer than four ranks, a rank has several shards of a table.
        "column_wise": plans.column_wise([(number + shard) % ranks for shard in range(4)]),
        "row_wise": plans.row_wise(),
        "table_row_wise": plans.table_row_wise(number % hosts),
        "grid_shard": plans.grid_shard([*range(hosts)]),
        "data_parallel": plans.data_parallel(),
    }[sharding if sharding in SHARDINGS else (MIXED if sharding == "mixed" else sharding)[number]]


def shard(model, sharding, is_ours=True, kernel="fused", device=CPU, fused=ADAGRAD, **options):
    os.environ["LOCAL_WORLD_SIZE"] = str(on_a_host := max(dist.get_world_size() // 2, 1))
    library = hotrow.torchrec if is_ours else embeddingbag if model.is_pooled else embedding
    kind = library.EmbeddingBagCollectionSharder if model.is_pooled else library.EmbeddingCollectionSharder
    # FBGEMM's default is managed memory.
    sharder = kind(fused | ({"uvm_host_mapped": True} if device.type == "cuda" else {}), **options)
    # TorchRec's own sharders offer fewer shardings on the CPU than work there.
    offering = hotrow.torchrec.EmbeddingBagCollectionSharder() if model.is_pooled and not is_ours else sharder
    ways = {name: _way(sharding, number) for number, name in enumerate(sharder.shardable_parameters(model.sparse))}
    plan = plans.construct_module_sharding_plan(model.sparse, ways, offering, on_a_host, dist.get_world_size(), device.type)
    for table in plan.values():
        table.compute_kernel = "dense" if table.sharding_type == "data_parallel" else kernel
    model.dense.to(device)
    return DistributedModelParallel(model, device=device, plan=ShardingPlan({"sparse": plan}), sharders=[sharder])


def draw_batch(step, rows=ROWS, is_weighted=False, is_variable=False, samples=None):
    """This rank's share of a step's samples. Given `samples`, that many are shared out among the ranks."""
    ranks, generator = dist.get_world_size(), torch.Generator().manual_seed(step)
    count = SAMPLES if samples is None else samples // ranks
    own = slice(dist.get_rank() * count, (dist.get_rank() + 1) * count)
    names = [(feature, most) for name, most in rows.items() for feature in FEATURES[name]]
    lengths = torch.randint(4, (len(names), ranks * count), generator=generator)[:, own]
    ids = torch.stack([torch.randint(most, (ranks * count, 3), generator=generator)[own] for _, most in names])
    labels, keys, more = torch.rand(ranks * count, generator=generator)[own], [name for name, _ in names], {}
    if is_variable:
        # Each feature has its own number of distinct bags, which the samples share.
        sizes = [1 + (step + number + own.start) % count for number in range(len(names))]
        inverse = torch.stack([torch.arange(count) % size for size in sizes])
        lengths, ids = (torch.cat([bags[:size] for bags, size in zip(each, sizes)]) for each in (lengths, ids))
        more = {"stride_per_key_per_rank": [[size] for size in sizes], "inverse_indices": (keys, inverse)}
    values = ids[torch.arange(3) < lengths[..., None]]
    weights = (values % 7 + 1) / 4 if is_weighted else None
    features = torchrec.KeyedJaggedTensor(keys, values, weights, lengths.flatten().int(), **more)
    return Batch(torch.empty(0), features, labels)


class Job:
    """A sharded model and its optimizer. With `is_filled`, its weights are the same whoever shards it and however."""

    def __init__(self, sharding, model=None, is_filled=True, **options):
        torch.manual_seed(1)
        unsharded = model if isinstance(model, Model) else Model(**(model or {}))
        self.rows, self.is_weighted = unsharded.rows, unsharded.is_weighted
        self.model = shard(unsharded, sharding, **options)
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        optimizers = [
            self.model.fused_optimizer,
            KeyedOptimizerWrapper(dense, lambda each: torch.optim.Adagrad(each, 0.001, eps=1e-3)),
        ]
        self.optimizer, self.tables = CombinedOptimizer(optimizers), hotrow.torchrec.local_tables(self.model)
        if is_filled:
            generator = torch.Generator().manual_seed(2)
            state = self.model.state_dict()
            self.model.load_state_dict(
                {key: torch.randn(state[key].shape, generator=generator) / 4 for key in sorted(state)}
            )

    def batch(self, step, **options):
        return draw_batch(step, self.rows, self.is_weighted, **options)

    def train(self, steps, pipeline=None, **batch):
        batches = (self.batch(step, **batch) for step in steps)
        if pipeline is not None:
            pipeline = pipeline(self.model, self.optimizer, self.model.device)
            return torch.stack([pipeline.progress(batches) for _ in steps])
        return torch.stack([self.step(each.to(self.model.device)) for each in batches])

    def step(self, batch):
        self.optimizer.zero_grad()
        loss, detached = self.model(batch)
        loss.backward()
        self.optimizer.step()
        return detached

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def save(self, path):
        dcp.save(self.state(), checkpoint_id=path)

    def load(self, path):
        dcp.load({"model": self.model, "optimizer": self.optimizer}, checkpoint_id=path)

    def whole(self, key):
        """A table's weights, from all the ranks."""
        sharded = self.model.state_dict()[
            f"sparse.{'embedding_bags' if self.model.module.is_pooled else 'embeddings'}.{key}.weight"
        ]
        whole = torch.zeros(sharded.shape, device=self.model.device)
        for each in sharded.local_shards():
            (row, column), (rows, columns) = each.metadata.shard_offsets, each.metadata.shard_sizes
            whole[row : row + rows, column : column + columns] = each.tensor
        dist.all_reduce(whole)
        return whole

    def batches_looked_up(self):
        """The fewest batches that any of hotrow's modules has had, on any rank. It is 0 if there is no such module."""
        counts = [None] * dist.get_world_size()
        dist.all_gather_object(counts, [int(tables.get_uvm_cache_stats()[0]) for tables in self.tables])
        return min((count for own in counts for count in own), default=0)
