"""Attacks and defenses as users write them, against the public names only."""

from pathlib import Path
from typing import Literal

import numpy as np
import torch

import unpatch


class FewBits(unpatch.PixelDefense):
    bits: int = 3
    rounding: Literal["nearest", "down"] = "nearest"

    def apply(self, images):
        levels = images * (2**self.bits - 1)
        return (levels.round() if self.rounding == "nearest" else levels.floor()) / (
            2**self.bits - 1
        )


class Jitter(unpatch.PixelDefense):
    """It draws from all three global generators, and mixes the rows that it is shown."""

    sigma: float = 0.1

    def apply(self, images):
        noise = torch.randn_like(images) * np.random.uniform(0.5, 1)
        return (images + self.sigma * noise - 0.1 * images.mean()).clamp(0, 1)


class Average(unpatch.Defense):
    """It keeps a running mean of the frames, and edits its input in place."""

    def pixels(self, images, call):
        count, total = call.memory or (0, 0)
        call.memory, call.score = (count + 1, total + images), count
        return images.add_(total).div_(count + 1)


class MeanShift(unpatch.Defense):
    """It is fitted on patched data, and edits the residual stream where it detects a patch."""

    layer: int = 1
    fits_on_patch = detects = differentiable = True
    evasion_weights = (0.0, 1.0)

    def fit(self, data):
        clean, patched = data.activations(self.layer), data.activations(self.layer, patched=True)
        shift = (patched - clean).mean(0)
        return {"shift": shift, "middle": (patched + clean).mean(0) @ shift / 2}

    def residual(self, layer, hidden, valid, call):
        if layer != self.layer:
            return hidden
        call.evidence = hidden[valid].mean(0) @ self.fitted["shift"] - self.fitted["middle"]
        call.score = call.evidence.sigmoid()
        return hidden - self.fitted["shift"] if call.evidence > 0 else hidden


class ClipTokens(unpatch.Defense):
    def fit(self, data):
        return {"limit": data.tokens().abs().mean()}

    def tokens(self, tokens, call):
        return tokens.clamp(-self.fitted["limit"], self.fitted["limit"])


class Shrink(unpatch.Defense):
    factor: float = 0.5

    def weights(self, model):
        encoder = (item for item in model.named_parameters() if "visual_encoder" in item[0])
        return {name: self.factor * weight for name, weight in encoder}


class Tint(unpatch.PixelDefense):
    """It reads a file at run time."""

    colour: Path

    def apply(self, images):
        return images * torch.tensor(np.loadtxt(self.colour)).float()[:, None, None]


class Lift(unpatch.Attack):
    def loss(self, actions, clean):
        return -actions[..., 2].mean()


class Displace(unpatch.Attack):
    layer: int = 1

    def output(self, forward):
        return forward.activations(self.layer)

    def loss(self, actions, clean):
        return -(actions - clean).square().mean()


class RandomSearch(Lift):
    """It needs no gradient, and keeps a state."""

    @torch.no_grad()
    def update(self, patch, loss, state):
        state["step"] = 0.9 * state.get("step", torch.tensor(1.0))
        other = (patch + state["step"] * torch.randn_like(patch)).clamp(0, 1)
        return other if loss(other) < loss(patch) else patch


class Stripes(unpatch.Attack):
    period: int = 2

    def draw(self, policy, size, seed):
        stripes = 255 * (np.arange(size) // self.period % 2)
        return np.broadcast_to(stripes[:, None, None], (size, size, 3)).astype(np.uint8)
