"""Running checks on several gloo ranks."""

import gc

import torch
import torch.distributed as dist


def run_on_ranks(checks, folder, count=2):
    """Starts the ranks once, and has each call every check with its rank and `folder`."""
    (group := folder / "group").unlink(missing_ok=True)
    torch.multiprocessing.spawn(_run_rank, (checks, folder, group.as_uri(), count), nprocs=count)


def _run_rank(rank, checks, folder, group, count):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", group, rank=rank, world_size=count)
    for check in checks:
        check(rank, folder)
    # A wrapper that is left in a traceback would keep the group's threads running as Python ends.
    gc.collect()
    dist.destroy_process_group()
