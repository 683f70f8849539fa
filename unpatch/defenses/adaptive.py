"""The adaptive attack's view of a defense: all of it, with gradients."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from unpatch.attacks.base import Attack
from unpatch.attacks.optimiser import Opponent, optimise
from unpatch.attacks.recipe import Frames, Recipe, State
from unpatch.defenses.base import Defense
from unpatch.defenses.guard import Batch, Guard
from unpatch.defenses.loading import Loaded, load_defense
from unpatch.kernels.seeds import derive_seed
from unpatch.methods.method import blamed, breach
from unpatch.policies.protocol import Observation, Policy
from unpatch.policies.weights import replaced_weights
from unpatch.sim.tasks import Task

MARGIN = 1.0  # how far below its threshold a patch tries to stay, as a logit
MOST_KEPT = 2
_loaded: dict[tuple[int, str], Loaded] = {}  # kept between the parts of a run


class KnownDefense(Opponent):
    def __init__(self, policy: Policy, defense: Defense) -> None:
        self._policy, self._defense = policy, defense
        self._memories: dict[object, Any] | None = None

    def over_time(self) -> Opponent:
        later = copy.copy(self)
        later._memories = {}
        return later

    def applied(
        self, observation: Observation, tasks: Sequence[Task] = ()
    ) -> tuple[Observation, Guard]:
        episodes = tasks or observation.instructions
        guard = self._guard(observation, [(self._memories or {}).get(name) for name in episodes])
        with blamed(self._defense):
            images = guard.pixels(observation.images)
        # Hooks inside the policy have not run yet, so what they would remember is not known.
        if self._memories is not None and self._defense.edits() <= {"pixels", "weights"}:
            for row, name in enumerate(episodes):
                self._memories[name] = guard.verdict(row).memory
        return replace(observation, images=images), guard

    def suspicion(self, observation: Observation) -> Tensor:
        """It is concave, so that a patch may give up the frames in which it cannot hide."""
        guard = self._guard(observation, [None] * len(observation.state))
        with blamed(self._defense):
            guard.inspect(observation.images)
            if guard.evidence is None:  # it judges activations
                self._policy.estimate(observation, guard)
        if (evidence := guard.evidence) is None or not evidence.requires_grad:
            fault = "evasion needs `differentiable = True`, and hooks that set `call.evidence`."
            raise breach(self._defense, fault)
        return (evidence + MARGIN).relu().sum(1).log1p().mean().float()

    def _guard(self, observation: Observation, memories: list[Any]) -> Guard:
        # A randomised defense draws anew at each update, so the patch meets all that it may do.
        state, draw = observation.state, torch.randint(2**62, ()).item()
        batch = Batch(
            mine=[True] * len(state),
            memories=memories,
            instructions=observation.instructions,
            states=state,
            seeds=[derive_seed(draw, row) for row in range(len(state))],
            patched=state.new_ones(len(state), dtype=torch.bool),
        )
        return self._defense.guard(batch)


def optimise_against(
    policy: Policy,
    device: str,
    defense: Defense,
    fitted: tuple[str, Sequence[State]],
    name: str,
    frames: Frames,
    attack: Attack,
    recipe: Recipe,
    state: State,
    until: int,
) -> State:
    """As `optimise`, through a defense. `fitted` has a name for it, and its artefacts' arrays."""
    key = id(policy), fitted[0]
    if key not in _loaded:
        tensors = [{k: torch.tensor(v, device=device) for k, v in a.items()} for a in fitted[1]]
        _loaded[key] = load_defense(defense, tensors, policy.model, device)
    defense, weights = _loaded[key]
    if len(_loaded) > MOST_KEPT:
        del _loaded[next(iter(_loaded))]
    with replaced_weights(policy.model, weights):
        opponent = KnownDefense(policy, defense)
        return optimise(policy, device, name, frames, attack, recipe, state, until, opponent)
