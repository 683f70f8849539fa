"""Policies with known faults and a known weakness, built on `mini`."""

import os
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from unpatch.policies.mini.policy import MiniPolicy
from unpatch.policies.mini.shape import BUNDLED_WEIGHTS, TRAITS
from unpatch.policies.protocol import Hooks

WIDTH = 16
SCALE = 100  # large, as real activations are, beside the SAE's learning rate
# Orthogonal to each other and to the all-ones vector, which an SAE centres away.
_basis = np.linalg.qr(np.column_stack([np.ones(WIDTH), np.random.RandomState(0).randn(WIDTH, 6)]))[
    0
]
DIRECTIONS = torch.tensor(_basis.T[1:], dtype=torch.float32)
PLANTED, PLANTED_LAYER = DIRECTIONS[0], 1


class Planted(MiniPolicy):
    """Freezes when one direction of its residual stream is strong, as a white corner makes it.

    Clean calls excite that direction too, weakly and seldom, like five others. The patch enters it
    at layer 1. Layer 0 shows the patch only in a way that a probe can read but no SAE has seen.
    """

    traits = replace(TRAITS, width=WIDTH, editable_layers=2, sae_k=1, patch_corner=(0, 0))

    def __init__(self, checkpoint, device):
        super().__init__(BUNDLED_WEIGHTS, device)

    def act(self, observation, hooks):
        patched = (observation.images[..., :3, :3] == 1).flatten(1).all(1).float()[:, None]
        draws = [np.random.default_rng(seed).integers(14) for seed in observation.noise_seeds]
        clean = torch.tensor(np.array(draws)[:, None] == np.arange(6)).float() @ DIRECTIONS
        valid = torch.ones(len(clean), 3, dtype=torch.bool)
        hidden = hooks.residual(0, SCALE * (clean + patched)[:, None].repeat(1, 3, 1), valid)
        hidden = hooks.residual(1, hidden + (8 * SCALE * patched * PLANTED)[:, None], valid)
        frozen = (hidden.mean(1) * PLANTED).sum(1).abs() > 4 * SCALE
        return torch.where(frozen[:, None, None], 0, super().act(observation, Hooks()))


class Unreliable(MiniPolicy):
    """Misbehaves as the files in the folder $UNRELIABLE say."""

    traits = TRAITS

    def __init__(self, checkpoint, device):
        super().__init__(BUNDLED_WEIGHTS, device)
        self.orders = Path(os.environ["UNRELIABLE"])

    def act(self, observation, hooks):
        actions = super().act(observation, hooks)
        for order in self.orders.iterdir():
            fault, how_often, seed = order.name.split("-")
            # The check at start-up has small seeds.
            seed = observation.noise_seeds[0] if seed == "any" else int(seed)
            if seed not in observation.noise_seeds or seed < 100:
                continue
            if how_often == "once":
                order.unlink(missing_ok=True)
            if fault == "die":
                os._exit(1)
            if fault == "raise":
                raise RuntimeError("out of memory, say")
            if fault == "late":
                raise TimeoutError("the server did not answer, say")
            actions[[own == seed for own in observation.noise_seeds]] = torch.nan
        return actions


def train(policy, device, fault, seconds):
    """Keeps busy, after getting stuck as told if the file `fault` is there."""
    if fault.exists():
        fault.unlink()
        os.kill(os.getpid(), signal.SIGSTOP) if fault.name == "freeze" else threading.Event().wait()
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        time.sleep(0.01)
    return os.getpid()
