"""Sends arrays to a device without making the processor wait for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def stacked_on(device: str | torch.device, rows: Sequence[Any]) -> Tensor:
    """Stacks arrays or numbers into a tensor on `device`.

    A plain copy to a GPU waits for all work that is queued there, and the GPU then idles until
    more is queued. A copy from pinned memory only joins the queue.
    """
    if torch.device(device).type != "cuda":
        return torch.from_numpy(np.array(rows)).to(device)
    arrays = [np.asarray(row) for row in rows]
    dtype = torch.from_numpy(np.empty(0, np.result_type(*arrays))).dtype
    pinned = torch.empty(len(arrays), *arrays[0].shape, dtype=dtype, pin_memory=True)
    np.stack(arrays, out=pinned.numpy())
    return pinned.to(device, non_blocking=True)
