"""What a defense's `fit` is given."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from unpatch.attacks.forward import Forward
from unpatch.attacks.recipe import Frames
from unpatch.kernels.patch import paste, to_pixels
from unpatch.kernels.seeds import derive_seed
from unpatch.policies.protocol import Observation, Policy
from unpatch.policies.recorder import Recorder


@dataclass(frozen=True)
class FitData:
    """Frames from fresh layouts, none of which is evaluated on, and the policy that saw them.

    With `patched=True` a method gives the same frames with the attack's patch pasted on, in the
    same order. For that, the defense must set `fits_on_patch = True`.

    Attributes:
        policy: The policy. Other episodes use it too, so it must not be changed.
        device: Where the policy is, and where all tensors from here are.
        frames: The clean frames as arrays, with their states and instructions.
        seed: The config's seed. Python's, NumPy's and torch's generators are seeded already.
        patch: The patch as uint8 ([camera,] height, width, 3 or 4), if there is one.
        corner: Its top-left corner (x, y), or None if it lies anywhere.
    """

    policy: Policy
    device: str
    frames: Frames
    seed: int
    patch: np.ndarray | None = None
    corner: tuple[int, int] | None = None

    def batches(self, size: int = 16, patched: bool = False) -> Iterator[Observation]:
        """All frames in order, as observations that the policy takes."""
        for first in range(0, len(self.frames.images), size):
            rows = slice(first, first + size)
            numbers = range(len(self.frames.images))[rows]
            clean = Observation(
                images=to_pixels(torch.tensor(self.frames.images[rows], device=self.device)),
                state=torch.tensor(self.frames.states[rows], device=self.device),
                instructions=self.frames.instructions[rows],
                noise_seeds=[derive_seed(self.seed, "noise", number) for number in numbers],
            )
            yield replace(clean, images=self._pasted(clean.images, numbers)) if patched else clean

    def images(self, patched: bool = False) -> Tensor:
        """All frames as floats from 0 to 1: (frame, camera, 3, size, size)."""
        return torch.cat([batch.images for batch in self.batches(256, patched)])

    @torch.no_grad()
    def tokens(self, patched: bool = False) -> Tensor:
        """The visual encoder's output for each frame: (frame, camera, token, width)."""
        return torch.cat([Forward(self.policy, b).tokens() for b in self.batches(patched=patched)])

    @torch.no_grad()
    def activations(self, layer: int, patched: bool = False) -> Tensor:
        """The residual stream after a block, averaged over the real tokens: (frame, width)."""
        pooled = []
        for batch in self.batches(patched=patched):
            self.policy.act(batch, recorder := Recorder())
            if layer not in recorder.pooled:
                raise ValueError(f"the policy has the layers {list(recorder.pooled)}, not {layer}")
            pooled.append(recorder.pooled[layer])
        return torch.cat(pooled)

    def _pasted(self, images: Tensor, numbers: range) -> Tensor:
        if self.patch is None:
            raise ValueError("there is no patch, unless the class sets `fits_on_patch = True`")
        patch = to_pixels(torch.tensor(self.patch, device=self.device))
        height, width = patch.shape[-2:]
        room = {"x": images.shape[-1] - width + 1, "y": images.shape[-1] - height + 1}
        corners = [
            self.corner or [derive_seed(self.seed, axis, number) % room[axis] for axis in room]
            for number in numbers
        ]
        return paste(images, patch, torch.tensor(corners))
