"""The adaptive attack's view of a defense: all of it, with gradients."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from unpatch.attacks.objectives import Shield
from unpatch.attacks.optimiser import optimise
from unpatch.attacks.recipe import Frames, Recipe, State
from unpatch.defenses.catalog import DEFENSES
from unpatch.defenses.protocol import Guard, Rows
from unpatch.episode import Protection
from unpatch.policies.protocol import Observation, Policy
from unpatch.sim.tasks import Task

MARGIN = 1.0  # how far below its threshold a patch tries to stay, as a logit
MOST_SHIELDS = 2
_shields: dict[tuple[int, Protection], Shield] = {}  # kept between a run's parts


class KnownDefense(Shield):
    def __init__(
        self, policy: Policy, device: str, protection: Protection, artefacts: Sequence[State]
    ) -> None:
        self._policy, self._protection = policy, protection
        tensors = ({k: torch.tensor(v, device=device) for k, v in a.items()} for a in artefacts)
        self._defense = DEFENSES[protection.method](*tensors)
        self._memories: dict[object, Any] | None = None

    def over_time(self) -> Shield:
        later = copy.copy(self)
        later._memories = {}
        return later

    def applied(
        self, observation: Observation, tasks: Sequence[Task] = ()
    ) -> tuple[Observation, Guard]:
        episodes = tasks or observation.instructions
        guard = self._guard(observation, [(self._memories or {}).get(name) for name in episodes])
        images = guard.pixels(observation.images)
        if self._memories is not None:
            for row, name in enumerate(episodes):
                self._memories[name] = guard.verdict(row).memory
        return replace(observation, images=images), guard

    def suspicion(self, observation: Observation) -> Tensor:
        """Concave, so that a patch may give up the frames where it cannot hide."""
        guard = self._guard(observation, [None] * len(observation.state))
        guard.inspect(observation.images)
        if guard.evidence is None:  # it judges activations
            self._policy.estimate(observation, guard)
        assert guard.evidence is not None
        return (guard.evidence + MARGIN).relu().sum(1).log1p().mean().float()

    def _guard(self, observation: Observation, memories: list[Any]) -> Guard:
        instructions, state = observation.instructions, observation.state
        rows = Rows(
            settings=[self._protection] * len(state),
            memories=memories,
            instructions=instructions,
            states=state,
            patched=state.new_ones(len(state), dtype=torch.bool),
        )
        return self._defense.guard(rows)


def optimise_against(
    policy: Policy,
    device: str,
    name: str,
    frames: Frames,
    recipe: Recipe,
    defense: tuple[Protection, Sequence[State]],
    state: State,
    until: int,
) -> State:
    key = id(policy), defense[0]
    if key not in _shields:
        _shields[key] = KnownDefense(policy, device, *defense)
    shield = _shields[key]
    if len(_shields) > MOST_SHIELDS:
        del _shields[next(iter(_shields))]
    return optimise(policy, device, name, frames, recipe, {}, state, until, shield)
