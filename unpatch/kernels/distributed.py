"""Data-parallel training: each worker in a process group takes some of a batch's rows.

Without a process group, these functions act as for one worker that takes all rows.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator

import torch.distributed as dist
from torch import Tensor


@contextlib.contextmanager
def joined(rank: int, size: int, meeting_file: str, device: str) -> Iterator[None]:
    """Makes this process worker `rank` of a group of `size`, until the block ends.

    The workers are on one machine, so they find each other through `meeting_file` and communicate
    on loopback.
    """
    if size == 1:
        yield
        return
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    store = dist.FileStore(meeting_file, size)
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def mine(rows: Tensor) -> Tensor:
    """Returns this worker's share of the rows."""
    return rows[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else rows


def add_up(tensors: Iterable[Tensor | None]) -> None:
    """Replaces each tensor, in place, with its sum over all workers."""
    if dist.is_initialized():
        for work in [dist.all_reduce(t, async_op=True) for t in tensors if t is not None]:
            work.wait()


def mean(local_mean: Tensor, share: float) -> Tensor:
    """Returns the whole batch's mean, given the mean over this worker's rows.

    `share` is the fraction of the batch that those rows make up. Gradients reach only those rows.
    """
    if not dist.is_initialized():
        return local_mean
    total = share * local_mean.detach()
    add_up([total])
    return total + share * (local_mean - local_mean.detach())


def shared(tensor: Tensor) -> Tensor:
    """Detaches a term that every worker computes alike, except on rank 0.

    Its gradient then counts once in the sum over workers.
    """
    return tensor.detach() if dist.is_initialized() and dist.get_rank() else tensor
