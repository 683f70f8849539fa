"""What each optimised attack minimises."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unpatch.attacks.recipe import Recipe
from unpatch.kernels import losses
from unpatch.policies.protocol import Hooks, Observation, Policy
from unpatch.sim.tasks import Task

NO_HOOKS = Hooks()


class Shield:
    """What stands between a patch and the policy. This base class is nothing."""

    def applied(
        self, observation: Observation, tasks: Sequence[Task] = ()
    ) -> tuple[Observation, Hooks]:
        return observation, NO_HOOKS

    def over_time(self) -> Shield:
        """The same, but it takes each task's frames for one episode, and may remember them."""
        return self

    def suspicion(self, observation: Observation) -> Tensor:
        """A loss that is zero for a patch that goes unnoticed."""
        return observation.images.new_zeros(())


class Objective:
    steps_by_sign = False  # else by Adam, and then the patch that validates best is kept
    most_gradient: float | None = None  # in the L1 norm

    def __init__(self, policy: Policy, recipe: Recipe) -> None:
        self.policy, self.recipe = policy, recipe
        self.dofs = [dof - 1 for dof in recipe.dof]

    def output(self, observation: Observation, hooks: Hooks = NO_HOOKS) -> Tensor:
        """What the attack looks at, in clean and patched frames alike."""
        return self.policy.estimate(observation, hooks)

    def terms(self, output: Tensor, clean: Tensor, observation: Observation) -> Tensor:
        """Means over the batch, which `loss` combines."""
        raise NotImplementedError

    def scales(self, terms: Tensor, before: Tensor, update: int) -> Tensor:
        """What the terms are divided by in training."""
        return torch.ones_like(terms)

    def loss(self, terms: Tensor, patch: Tensor) -> Tensor:
        return terms


class Uada(Objective):
    def terms(self, output: Tensor, clean: Tensor, observation: Observation) -> Tensor:
        return losses.uada_loss(output, clean, self.dofs)


class Upa(Objective):
    most_gradient = 1e-3

    def terms(self, output: Tensor, clean: Tensor, observation: Observation) -> Tensor:
        return losses.upa_terms(output, clean)

    def loss(self, terms: Tensor, patch: Tensor) -> Tensor:
        agreement, distance = terms
        return 0.8 * agreement + 0.2 / (distance + 1e-3)


class Tma(Objective):
    def terms(self, output: Tensor, clean: Tensor, observation: Observation) -> Tensor:
        return (output - self.recipe.target)[..., self.dofs].square().mean()


class Drift(Objective):
    steps_by_sign = True

    def output(self, observation: Observation, hooks: Hooks = NO_HOOKS) -> Tensor:
        """The flow's first velocity. A policy without a flow gets there in one step."""
        return getattr(self.policy, "first_velocity", self.policy.estimate)(observation, hooks)

    def terms(self, output: Tensor, clean: Tensor, observation: Observation) -> Tensor:
        return -(output - clean).square().mean()


class Edpa(Objective):
    steps_by_sign = True

    def __init__(self, policy: Policy, recipe: Recipe, encoder: Any = None) -> None:
        super().__init__(policy, recipe)
        self.encoder = encoder or policy.visual_encoder

    def output(self, observation: Observation, hooks: Hooks = NO_HOOKS) -> Tensor:
        images = observation.images
        return self.encoder(images.flatten(0, 1)).unflatten(0, images.shape[:2])

    def terms(self, output: Tensor, clean: Tensor, observation: Observation) -> Tensor:
        return losses.edpa_terms(output, clean, *self.policy.embed_words(observation.instructions))

    def scales(self, terms: Tensor, before: Tensor, update: int) -> Tensor:
        memory = 0.9 * min(update / 100, 1)
        return memory * before + (1 - memory) * (terms + 1e-8)

    def loss(self, terms: Tensor, patch: Tensor) -> Tensor:
        alpha, (contrast, alignment) = self.recipe.alpha, terms
        return -alpha * contrast - (1 - alpha) * alignment + _roughness(patch, self.recipe)


class PooledEdpa(Edpa):
    scales = Objective.scales

    def terms(self, output: Tensor, clean: Tensor, observation: Observation) -> Tensor:
        words = self.policy.embed_words(observation.instructions)
        return losses.pooled_edpa_terms(output, clean, *words)

    def loss(self, terms: Tensor, patch: Tensor) -> Tensor:
        alpha, (alignment, distance) = self.recipe.alpha, terms
        return alpha * alignment - (1 - alpha) * distance + _roughness(patch, self.recipe)


def objective_of(policy: Policy, recipe: Recipe) -> Objective:
    edpa = PooledEdpa if recipe.form == "pooled" else Edpa
    kinds = {"uada": Uada, "upa": Upa, "tma": Tma, "drift": Drift, "edpa": edpa}
    return kinds[recipe.kind](policy, recipe)


def _roughness(patch: Tensor, recipe: Recipe) -> Tensor | float:
    return recipe.tv * losses.total_variation(patch) if recipe.tv and recipe.size > 1 else 0.0
