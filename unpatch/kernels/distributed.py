"""Data parallelism: each member of a team takes some of a batch's rows. One alone takes all."""

import contextlib
import os
from collections.abc import Iterable, Iterator

import torch.distributed as dist
from torch import Tensor


@contextlib.contextmanager
def joined(rank: int, size: int, meeting_file: str, device: str) -> Iterator[None]:
    """A team is on one machine, so it meets in a file and talks on loopback."""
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
    return rows[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else rows


def add_up(tensors: Iterable[Tensor | None]) -> None:
    """Replaces each tensor with its sum over the team."""
    if dist.is_initialized():
        for work in [dist.all_reduce(t, async_op=True) for t in tensors if t is not None]:
            work.wait()


def mean(own: Tensor, share: float) -> Tensor:
    """The whole batch's mean, from that of this member's share. Gradients reach only the share."""
    if not dist.is_initialized():
        return own
    total = share * own.detach()
    add_up([total])
    return total + share * (own - own.detach())


def shared(tensor: Tensor) -> Tensor:
    """For a term that every member computes alike, so that the team counts its gradient once."""
    return tensor.detach() if dist.is_initialized() and dist.get_rank() else tensor
