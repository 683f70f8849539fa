"""An Adam optimiser whose state can be saved as arrays, so that training can resume."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOMENTS = ("exp_avg", "exp_avg_sq")


def resumed_adam(
    weights: Mapping[str, Tensor], state: Mapping[str, np.ndarray], **options: Any
) -> tuple[torch.optim.Adam, dict[str, Tensor]]:
    """Returns an optimiser that continues from `state`, and its moments by name.

    The optimiser updates the moments in place. To resume later, save them in the next `state`, with
    the number of steps as "update". An empty `state` starts afresh.
    """
    adam, moments = torch.optim.Adam(weights.values(), **options), {}
    for name, weight in weights.items():
        adam.state[weight] = {"step": torch.tensor(float(state.get("update", 0)))}
        for moment in _MOMENTS:
            key = f"{moment} {name}".strip()
            saved = torch.tensor(state.get(key, 0.0))
            adam.state[weight][moment] = moments[key] = torch.empty_like(weight).copy_(saved)
    return adam, moments
