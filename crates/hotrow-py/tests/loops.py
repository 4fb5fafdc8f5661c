"""Seeded training loops that run on PyTorch's tables and on hotrow's, whose results must agree."""

import contextlib
import copy
import random

import hotrow.torch as ht
import torch
from support import close
from torch.nn.parallel import DistributedDataParallel

ROWS, WIDTH, STEPS = 60, 6, 8
PLACEMENTS = "device", "host", "disk"


class RowwiseAdagrad(torch.optim.Optimizer):
    """The reference, since PyTorch has none."""

    def __init__(self, params, lr, eps):
        super().__init__(params, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                gradient, total = weight.grad.to_dense(), self.state[weight].setdefault("sum", weight.new_zeros(len(weight)))
                total += gradient.square().mean(1)
                weight -= group["lr"] * gradient / (total.sqrt() + group["eps"])[:, None]


# A large epsilon keeps a step from magnifying the rounding of a gradient that nearly cancels.
OPTIMIZERS = [
    (torch.optim.SGD, ht.optim.SGD, {}),
    (torch.optim.Adagrad, ht.optim.Adagrad, {"eps": 1e-2}),
    (RowwiseAdagrad, ht.optim.RowwiseAdagrad, {"eps": 1e-2}),
    (torch.optim.SparseAdam, ht.optim.Adam, {"eps": 1e-3}),
]


def placed(placement, folder):
    """Options that put a table there, behind a cache of a few rows."""
    return {"placement": placement, "cache_bytes": 500} | ({"storage_dir": folder} if placement == "disk" else {})


class Model(torch.nn.Module):
    def __init__(self, mode, padding_idx):
        super().__init__()
        self.items = torch.nn.Embedding(ROWS, WIDTH, padding_idx, sparse=True)
        self.tags = torch.nn.EmbeddingBag(ROWS, WIDTH, mode=mode, padding_idx=padding_idx, sparse=True)
        self.top = torch.nn.Linear(WIDTH, 1)

    def forward(self, seen, offered, tags, offsets, weights):
        tagged = self.tags(tags, offsets, weights if self.tags.mode == "sum" else None)
        return self.top((self.items(seen).mean(1) + tagged).tanh() * self.items(offered)).square().mean()


def draw_batch(generator, device):
    def below(end, *shape):
        return torch.randint(end, shape, generator=generator)

    samples = int(below(5, 1)) + 1
    lengths = below(4, samples) + (torch.arange(samples) == 0)
    tags = below(ROWS, int(lengths.sum())) // 2
    batch = below(ROWS, samples, 3) // 3, below(ROWS, samples), tags, lengths.cumsum(0) - lengths
    return [each.to(device) for each in (*batch, torch.rand(len(tags), generator=generator))]


def clip_sparse(model, max_norm):
    """PyTorch's own function takes no sparse gradient."""
    gradients = [each.grad for each in model.parameters()]
    norm = torch.stack([each.to_dense().norm() for each in gradients]).norm()
    for gradient in gradients:
        gradient.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
    return norm


def train(model, optimizer, clip, seed, device, rank):
    """Returns each loss, norm and scale. With a `rank`, the model is one of several replicas."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed + 1000 * (rank or 0))
    wrapped = model if rank is None else DistributedDataParallel(model)
    optimizers = optimizer, torch.optim.SGD(model.top.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS + 2)
    scaler, results = torch.amp.GradScaler(device.type, init_scale=2.0**12, growth_interval=3, enabled=seed % 3 > 0), []
    for step in range(STEPS):
        micro_batches, max_norm = rng.randint(1, 3), rng.choice([None, 0.05, 100])
        # Only one rank overflows, and in only one of its batches.
        overflowing = rng.randrange(micro_batches) if scaler.is_enabled() and step in (2, 6) else None
        for number in range(micro_batches):
            with wrapped.no_sync() if rank is not None and number + 1 < micro_batches else contextlib.nullcontext():
                loss = wrapped(*draw_batch(generator, device))
                scaler.scale(loss * (1e38 if number == overflowing and not rank else 1) / micro_batches).backward()
            results.append(loss.item())
        if max_norm:
            for each in optimizers:
                scaler.unscale_(each)
            norm = clip(model, max_norm)
            assert norm.isfinite() == (overflowing is None)
            results += [norm.item()] * (overflowing is None)
        for each in optimizers:
            scaler.step(each)
            each.zero_grad()
        scaler.update()
        schedule.step()
        results.append(scaler.get_scale())
    return results


def check_loop(seed, device, placement, folder, rank=None):
    """Trains both, compares them, and returns the state of hotrow's model."""
    torch.manual_seed(seed + (rank or 0))
    theirs = Model(["sum", "mean"][seed // 4 % 2], [None, 0, -ROWS + 1][seed // 2 % 3])
    ours = ht.convert(copy.deepcopy(theirs), min_weights=0, **placed(placement, folder)).to(device)
    assert (ours.items.placement, ours.tags.placement) == (placement, placement)
    their_kind, our_kind, options = OPTIMIZERS[seed % len(OPTIMIZERS)]
    theirs.to(device)

    def groups(model):
        return [{"params": model.items.parameters()}, {"params": model.tags.parameters(), "lr": 0.02}]

    expected = train(theirs, their_kind(groups(theirs), lr=0.1, **options), clip_sparse, seed, device, rank)
    found = train(ours, our_kind(groups(ours), lr=0.1, **options), ht.optim.clip_grad_norm_, seed, device, rank)
    close(found, expected)
    close(state := ours.state_dict(), theirs.state_dict())
    return state
