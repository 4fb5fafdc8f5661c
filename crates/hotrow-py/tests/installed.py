"""Trains a cached table beside PyTorch's own. `cargo xtask installs` runs this with each wheel and release of PyTorch."""

import hotrow.torch as ht
import torch

torch.manual_seed(1)
theirs = torch.nn.EmbeddingBag(20_000, 16)
ours = ht.nn.EmbeddingBag.from_pretrained(theirs.weight, freeze=False, placement="host", cache_bytes=1 << 16)
sides = (theirs, torch.optim.SGD(theirs.parameters(), 0.1)), (ours, ht.optim.SGD(ours, 0.1))
for ids in torch.randint(20_000, (50, 64, 5)):
    for table, optimizer in sides:
        optimizer.zero_grad()
        table(ids).square().sum().backward()
        optimizer.step()
torch.testing.assert_close(ours.get_weights(range(20_000)), theirs.weight.detach())
write_backs = ours.stats().cache.write_backs
assert write_backs > 0
print(f"PyTorch {torch.__version__} has the same rows, after {write_backs} write-backs")
