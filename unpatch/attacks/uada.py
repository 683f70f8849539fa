"""UADA: one patch that pushes the chosen DoFs of every action towards the opposite bound."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from unpatch.kernels.patch import paste, random_warps, to_pixels, uada_loss
from unpatch.kernels.seeds import derive_seed
from unpatch.policies.protocol import Hooks, Observation, Policy

CHECKS = 20  # how often in a run the patch is validated and can be resumed from
WARM_UP_SHARE = 0.01
VALIDATION_SHARE, MOST_VALIDATION_FRAMES = 0.1, 8000
State = dict[str, np.ndarray]


@dataclass(frozen=True)
class Frames:
    images: np.ndarray  # uint8 (frame, camera, size, size, 3)
    states: np.ndarray
    instructions: Sequence[str]


@dataclass(frozen=True)
class Recipe:
    dof: tuple[int, ...]  # from 1, as in the papers
    size: int
    position: tuple[int, int]
    updates: int
    batch: int
    updates_per_batch: int
    learning_rate: float
    warp: bool
    anywhere: bool
    seed: int


def first_state(recipe: Recipe) -> State:
    patch = torch.rand(3, recipe.size, recipe.size, generator=_random(recipe, "start")).numpy()
    return {
        "update": np.array(0),
        "patch": patch,
        "exp_avg": np.zeros_like(patch),
        "exp_avg_sq": np.zeros_like(patch),
        "best": patch,
        "validation_losses": np.zeros(0),
    }


def finished_pixels(state: State) -> np.ndarray:
    """The patch that validated best, as uint8 (size, size, 3)."""
    return np.ascontiguousarray((state["best"] * 255).round().astype(np.uint8).transpose(1, 2, 0))


def optimise(policy: Policy, device: str, frames: Frames, recipe: Recipe, state: State) -> State:
    """Runs the updates up to the next check. Nothing but `state` carries over between calls."""
    patch = torch.tensor(state["patch"], device=device, requires_grad=True)
    optimiser = torch.optim.Adam([patch], eps=1e-6)
    moments = {name: torch.tensor(state[name], device=device) for name in ("exp_avg", "exp_avg_sq")}
    first = int(state["update"])
    optimiser.state[patch] = {"step": torch.tensor(float(first)), **moments}

    order = torch.randperm(len(frames.images), generator=_random(recipe, "split"))
    held_out = min(math.ceil(VALIDATION_SHARE * len(order)), MOST_VALIDATION_FRAMES)
    validation, training = order[:held_out], order[held_out:]
    end = min(recipe.updates, first + math.ceil(recipe.updates / CHECKS))
    for update in range(first, end):
        number = update // recipe.updates_per_batch
        if update == first or update % recipe.updates_per_batch == 0:
            picks = torch.randint(len(training), (recipe.batch,), generator=_random(recipe, number))
            batch = _Batch(policy, device, frames, training[picks], recipe)
        optimiser.param_groups[0]["lr"] = _learning_rate(recipe, number)
        optimiser.zero_grad()
        batch.loss(patch, _random(recipe, "place", update)).backward()
        optimiser.step()
        patch.data.clamp_(0, 1)

    with torch.no_grad():
        places = _random(recipe, "validation")
        loss = sum(
            _Batch(policy, device, frames, rows, recipe).loss(patch, places).item() * len(rows)
            for rows in validation.split(recipe.batch)
        ) / len(validation)
    pixels = patch.detach().cpu().numpy()
    return {
        "update": np.array(end),
        "patch": pixels,
        **{name: moment.cpu().numpy() for name, moment in moments.items()},
        "best": pixels if (loss < state["validation_losses"]).all() else state["best"],
        "validation_losses": np.append(state["validation_losses"], loss),
    }


class _Batch:
    """Frames, and the policy's own clean actions on them."""

    def __init__(
        self, policy: Policy, device: str, frames: Frames, rows: Tensor, recipe: Recipe
    ) -> None:
        self.policy, self.recipe = policy, recipe
        picks = rows.tolist()
        self.clean = Observation(
            images=to_pixels(torch.from_numpy(frames.images[picks]).to(device)),
            state=torch.from_numpy(frames.states[picks]).to(device),
            instructions=[frames.instructions[pick] for pick in picks],
            noise_seeds=[derive_seed(recipe.seed, "noise", pick) for pick in picks],
        )
        with torch.no_grad():
            self.clean_actions = policy.estimate(self.clean, Hooks())

    def loss(self, patch: Tensor, random: torch.Generator) -> Tensor:
        recipe, images = self.recipe, self.clean.images
        corners = torch.tensor(recipe.position).expand(len(images), 2)
        if recipe.anywhere:
            corners = torch.randint(
                images.shape[-1] - recipe.size + 1, corners.shape, generator=random
            )
        warps = random_warps(len(images), random) if recipe.warp else None
        patched = replace(self.clean, images=paste(images, patch, corners, warps))
        dofs = [dof - 1 for dof in recipe.dof]
        return uada_loss(self.policy.estimate(patched, Hooks()), self.clean_actions, dofs)


def _learning_rate(recipe: Recipe, batch_number: int) -> float:
    """A linear warm-up, then a cosine to zero, advancing with each batch."""
    done = (batch_number + 0.5) / math.ceil(recipe.updates / recipe.updates_per_batch)
    if done < WARM_UP_SHARE:
        return recipe.learning_rate * done / WARM_UP_SHARE
    decayed = (done - WARM_UP_SHARE) / (1 - WARM_UP_SHARE)
    return recipe.learning_rate * (1 + math.cos(math.pi * decayed)) / 2


def _random(recipe: Recipe, *purpose: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed("uada", recipe.seed, purpose))
