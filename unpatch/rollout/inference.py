"""Answers calls from many episodes, under different conditions, in one forward pass."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpatch.defenses.base import Defense
from unpatch.defenses.guard import Batch, Verdict
from unpatch.defenses.loading import Loaded, load_defense
from unpatch.episode import Call, FittedDefense, Reply, Rider
from unpatch.kernels.patch import paste, to_pixels
from unpatch.kernels.transfer import stacked_on
from unpatch.methods.method import blamed
from unpatch.methods.parcel import Parcel
from unpatch.policies.protocol import Observation, Policy
from unpatch.policies.remote.policy import RemotePolicy
from unpatch.policies.weights import replaced_weights
from unpatch.rollout import contract
from unpatch.rollout.guards import Guarded, Guards, memory_for


class Inference:
    """A policy that answers calls, each with its own patch and defense.

    Every pass has `batch_size` rows, and is padded if need be, since another shape would round
    differently.
    """

    def __init__(self, policy: Policy, device: str, batch_size: int) -> None:
        self.policy, self.device, self.batch_size = policy, device, batch_size
        self._artefacts: dict[str, dict[str, Tensor]] = {}
        self._parcels: dict[str, Parcel[Defense]] = {}
        self._defenses: dict[str, Loaded] = {}
        self._remote = policy if isinstance(policy, RemotePolicy) else None
        self._is_users = self._hooks_unchecked = hasattr(policy, "traits")
        if self._is_users:
            contract.check_class(policy, device)

    def add_artefact(self, name: str, value: Mapping[str, np.ndarray] | Parcel[Defense]) -> None:
        """Takes what calls will name: an artefact by its digest, or a defense by its text."""
        if isinstance(value, Parcel):
            self._parcels[name] = value
            return
        tensors = {key: torch.tensor(array, device=self.device) for key, array in value.items()}
        # Weights take the model's precision at once, so that they are not held twice.
        weights = dict(self.policy.model.named_parameters())
        self._artefacts[name] = {key: t.to(weights.get(key, t)) for key, t in tensors.items()}

    def answer(self, calls: Sequence[Call]) -> list[Reply]:
        # This is not checked at loading, since a class that is only evaluated need not call hooks.
        if self._hooks_unchecked and any(map(self._needs_hooks, calls)):
            contract.check_hooks(self.policy, self.device)
            self._hooks_unchecked = False
        return self._answer(calls)

    def forget(self, episodes: Iterable[str]) -> None:
        """Closes a remote policy's connections for episodes that have ended or crashed."""
        if self._remote:
            self._remote.forget(episodes)

    @torch.inference_mode()
    def _answer(self, calls: Sequence[Call]) -> list[Reply]:
        # Only a defense that brings weights of its own cannot share a pass.
        by_weights: dict[FittedDefense | None, list[int]] = defaultdict(list)
        for index, call in enumerate(calls):
            has_weights = call.defense and self._loaded(call.defense).weights
            by_weights[call.defense if has_weights else None].append(index)
        replies: dict[int, Reply] = {}
        for fitted, indices in by_weights.items():
            with replaced_weights(
                self.policy.model, self._loaded(fitted).weights if fitted else {}
            ):
                for first in range(0, len(indices), self.batch_size):
                    batch = indices[first : first + self.batch_size]
                    replies.update(
                        zip(batch, self._forward([calls[i] for i in batch]), strict=True)
                    )
        return [replies[index] for index in range(len(calls))]

    def rows_are_independent(self, frames_shape: tuple[int, ...]) -> bool:
        """Whether a row's result, to the last bit, is the same at every place in a batch."""
        calls = self._trial_calls(frames_shape)
        straight = self._answer(calls)
        moved = [*self._answer(calls[:1]), *self._answer(calls[1:])]
        return all(
            np.array_equal(getattr(one, part), getattr(other, part), equal_nan=True)
            for one, other in zip(straight, moved, strict=True)
            for part in ("actions", "activations")
            if getattr(one, part) is not None
        )

    def accelerate(self, frames_shape: tuple[int, ...]) -> bool:
        """Turns the policy's fast path on, if it has one and it gives the same actions here."""
        if not (accelerate := getattr(self.policy, "accelerate", None)):
            return False
        batches = [self._trial_calls(frames_shape, seed) for seed in range(2)]

        def actions() -> np.ndarray:
            return np.array([reply.actions for calls in batches for reply in self._answer(calls)])

        eager, agrees = actions(), False
        with contextlib.suppress(RuntimeError, OSError):  # a node may lack a compiler, say
            accelerate(True)
            agrees = np.linalg.norm(actions() - eager) <= contract.ROUNDING * np.linalg.norm(eager)
        if not agrees:
            accelerate(False)
        return bool(agrees)

    def _trial_calls(self, frames_shape: tuple[int, ...], seed: int = 0) -> list[Call]:
        rng = np.random.default_rng(seed)
        return [
            Call(
                frames=rng.integers(256, size=frames_shape, dtype=np.uint8),
                state=rng.normal(0, 0.1, 8).astype(np.float32),
                instruction="put the bowl on the plate" + " and stop" * (row % 3),
                noise_seed=row + seed,
                wants_activations=True,
            )
            for row in range(self.batch_size)
        ]

    def _forward(self, calls: list[Call]) -> list[Reply]:
        rows = calls + calls[-1:] * (self.batch_size - len(calls))
        images = to_pixels(self._tensor([call.frames for call in rows]))
        for row, call in enumerate(rows):
            if call.exposure:
                images[row] = self._patched(images[row], call)
        instructions = [call.instruction for call in rows]
        states = self._tensor([call.state for call in rows])

        def covered(row: int) -> Tensor:
            black, white = (self._patched(torch.full_like(images[0], n), rows[row]) for n in (0, 1))
            return (white - black).amin(1, keepdim=True) < 1

        seeds = [call.noise_seed for call in rows]
        patched = self._tensor([call.exposure is not None for call in rows])
        memories: dict[FittedDefense, dict[int, Any]] = defaultdict(dict)  # by row
        for row, call in enumerate(calls):
            for fitted, memory in (Rider(call.defense, call.memory), *call.riders):
                if fitted:
                    memories[fitted][row] = memory

        def guarded(fitted: FittedDefense) -> Guarded:
            defense, kept = self._loaded(fitted).defense, memories[fitted]
            mine = [row in kept for row in range(len(rows))]
            remembered = [memory_for(defense, kept.get(row)) for row in range(len(rows))]
            batch = Batch(mine, remembered, instructions, states, seeds, patched, covered)
            leads = [row for row, call in enumerate(calls) if call.defense == fitted]
            with blamed(defense):
                return Guarded(defense, defense.guard(batch), leads)

        guards = {fitted: guarded(fitted) for fitted in memories}
        hooks = Guards(calls, guards)
        observation = Observation(
            images=hooks.pixels(images),
            state=states,
            instructions=instructions,
            noise_seeds=seeds,
            turns=[call.turn for call in rows],
        )
        if self._is_users:  # one that draws from them then fails `rows_are_independent`
            contract.seed_global_generators(calls[0].noise_seed)
        actions = contract.actions_of(self.policy, observation, hooks)
        pooled = torch.stack(hooks.pooled, dim=1).cpu().numpy() if hooks.pooled else None

        def reply(row: int, fitted: FittedDefense | None) -> Reply:
            verdict = guards[fitted].guard.verdict(row) if fitted else Verdict()
            if self._remote and self._remote.unjudged[row]:  # by a defense behind the server
                verdict = verdict._replace(unjudged=True)
            activations = (
                pooled[row] if pooled is not None and calls[row].wants_activations else None
            )
            return Reply(actions[row], activations=activations, **verdict._asdict())

        replies = [reply(row, call.defense) for row, call in enumerate(calls)]
        for row, call in enumerate(calls):
            replies[row].riders = tuple(
                reply(row, rider.defense) if hooks.acts_alike(row, rider.defense) else None
                for rider in call.riders
            )
        return replies

    def _patched(self, cameras: Tensor, call: Call) -> Tensor:
        if not call.exposure:
            return cameras
        patch = to_pixels(self._artefacts[call.exposure.patch]["pixels"])
        return paste(cameras[None], patch, torch.tensor([call.exposure.corner]))[0]

    def _loaded(self, fitted: FittedDefense) -> Loaded:
        if fitted.text not in self._defenses:
            defense = self._parcels[fitted.text].open()
            artefacts = [self._artefacts[digest] for digest in fitted.artefacts]
            self._defenses[fitted.text] = load_defense(
                defense, artefacts, self.policy.model, self.device
            )
        return self._defenses[fitted.text]

    def _needs_hooks(self, call: Call) -> bool:
        defenses = filter(None, (call.defense, *(rider.defense for rider in call.riders)))
        edits = (self._loaded(fitted).defense.edits() for fitted in defenses)
        return call.wants_activations or any("residual" in hooks for hooks in edits)

    def _tensor(self, rows: list) -> Tensor:
        return stacked_on(self.device, rows)
