"""Running checks on two gloo ranks."""

import gc

import torch
import torch.distributed as dist


def run_on_two_ranks(checks, folder):
    """Starts the ranks once, and has each call every check with its rank and `folder`."""
    torch.multiprocessing.spawn(_run_rank, (checks, folder), nprocs=2)


def _run_rank(rank, checks, folder):
    dist.init_process_group("gloo", (folder / "group").as_uri(), rank=rank, world_size=2)
    for check in checks:
        check(rank, folder)
    # A wrapper that is left in a traceback would keep the group's threads running as Python ends.
    gc.collect()
    dist.destroy_process_group()
