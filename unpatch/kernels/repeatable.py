"""Makes training on a GPU repeat, where backward passes otherwise add up in any order."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate

import torch
import torch.utils.deterministic

settings: Any = torch.utils.deterministic  # its attributes are made as it is imported


def repeatable[**P, T](
    train: Callable[Concatenate[Any, str, P], T],
) -> Callable[Concatenate[Any, str, P], T]:
    """Runs `train(policy, device, …)` with torch's deterministic algorithms."""

    @functools.wraps(train)
    def deterministic(policy: Any, device: str, /, *given: P.args, **named: P.kwargs) -> T:
        if device == "cpu":  # which repeats as it is
            return train(policy, device, *given, **named)
        before, filled = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
        try:
            settings.fill_uninitialized_memory = False  # or each new tensor is written twice
            # Attention has a deterministic backward pass only in this mode, not in "warn".
            torch.set_deterministic_debug_mode("error")
            try:
                return train(policy, device, *given, **named)
            except RuntimeError as error:
                if "does not have a deterministic implementation" not in str(error):
                    raise
            # A user's policy has such an op. It is still trained, and torch's warning names the op.
            torch.set_deterministic_debug_mode("warn")
            return train(policy, device, *given, **named)
        finally:
            torch.set_deterministic_debug_mode(before)
            settings.fill_uninitialized_memory = filled

    return deterministic
