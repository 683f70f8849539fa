"""Draws batches of frames and patches them. Each draw depends on the seed and its number alone."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from unpatch.attacks.base import Attack
from unpatch.attacks.recipe import Frames, Recipe
from unpatch.kernels import distributed
from unpatch.kernels.patch import paste, random_warps, to_pixels
from unpatch.kernels.seeds import derive_seed
from unpatch.policies.protocol import Observation
from unpatch.sim.tasks import Task

VALIDATION_SHARE, MOST_VALIDATION_FRAMES = 0.1, 8000
CAMOUFLAGE_FRAMES = 64


class Batches:
    """A tenth of the frames are held out as `validation`, and the others are for `training`."""

    def __init__(self, frames: Frames, recipe: Recipe, device: str) -> None:
        self.frames, self.recipe, self.device = frames, recipe, device
        order = torch.randperm(len(frames.images), generator=self.random("split"))
        held_out = min(math.ceil(VALIDATION_SHARE * len(order)), MOST_VALIDATION_FRAMES)
        self.validation, self.training = order[:held_out], order[held_out:]

    def random(self, *purpose: object) -> torch.Generator:
        seed = derive_seed(self.recipe.kind, self.recipe.seed, purpose)
        return torch.Generator().manual_seed(seed)

    def new_patch(self, attack: Attack, *purpose: object) -> Tensor:
        recipe = self.recipe
        cameras = self.frames.images.shape[1:2] if recipe.per_camera else ()
        patch = torch.rand(*cameras, 3, recipe.size, recipe.size, generator=self.random(*purpose))
        if recipe.evasion:  # it starts as what it most often covers
            x, y = recipe.position or (0, 0)
            frames = self.clean(self.training[:CAMOUFLAGE_FRAMES]).images.cpu()
            views = recipe.camouflaged_as(frames.shape[1])
            covered = frames[:, views, :, y : y + recipe.size, x : x + recipe.size]
            return patch.lerp(covered.median(0).values.view_as(patch), 0.98).to(self.device)
        return attack.first_patch(patch).to(self.device)

    def draw(self, number: int) -> Tensor:
        """The frames of a training batch or, with several GPUs, this one's share of them."""
        shape = (self.recipe.batch,)
        picks = torch.randint(len(self.training), shape, generator=self.random(number))
        return distributed.mine(self.training[picks])

    def clean(self, rows: Tensor) -> Observation:
        frames, picks = self.frames, rows.tolist()
        return Observation(
            images=to_pixels(torch.from_numpy(frames.images[picks]).to(self.device)),
            state=torch.from_numpy(frames.states[picks]).to(self.device),
            instructions=[frames.instructions[pick] for pick in picks],
            noise_seeds=[derive_seed(self.recipe.seed, "noise", pick) for pick in picks],
        )

    def tasks(self, rows: Tensor) -> list[Task]:
        return [self.frames.tasks[row] for row in rows.tolist()] if self.frames.tasks else []

    def places(self, count: int, random: torch.Generator) -> tuple[Tensor, Tensor | None]:
        """Draws a corner and a warp for each of `count` frames, as the recipe asks."""
        recipe, side = self.recipe, self.frames.images.shape[2]
        if recipe.position and not recipe.anywhere:
            corners = torch.tensor(recipe.position).expand(count, 2)
        else:
            corners = torch.randint(side - recipe.size + 1, (count, 2), generator=random)
        return corners, random_warps(count, random) if recipe.warp else None

    def places_at(self, update: int) -> tuple[Tensor, Tensor | None]:
        corners, warps = self.places(self.recipe.batch, self.random("place", update))
        return distributed.mine(corners), None if warps is None else distributed.mine(warps)

    def patched(
        self, clean: Observation, patch: Tensor, corners: Tensor, warps: Tensor | None = None
    ) -> Observation:
        images = paste(clean.images, patch, corners, warps)
        if self.recipe.shown_in:
            shown = torch.tensor(self.recipe.shown_in, device=self.device)
            images = torch.where(shown[:, None, None, None], images, clean.images)
        return replace(clean, images=images)
