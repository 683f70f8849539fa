"""Answers calls from many episodes, under different conditions, in one forward pass."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unpatch.defenses.base import Defense
from unpatch.defenses.guard import Batch, Guard, Verdict
from unpatch.defenses.loading import Loaded, load_defense
from unpatch.episode import Call, FittedDefense, Reply
from unpatch.kernels.patch import paste, to_pixels
from unpatch.kernels.sae import pool
from unpatch.methods.method import blamed
from unpatch.methods.parcel import Parcel
from unpatch.policies.protocol import Hooks, Observation, Policy
from unpatch.policies.remote.policy import RemotePolicy
from unpatch.policies.weights import replaced_weights
from unpatch.rollout import contract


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

        hooks = _Guards(records=any(call.wants_activations for call in calls))
        seeds, padding = [call.noise_seed for call in rows], [False] * (len(rows) - len(calls))
        patched = self._tensor([call.exposure is not None for call in rows])
        for fitted in dict.fromkeys(call.defense for call in calls if call.defense):
            mine = [call.defense == fitted for call in calls] + padding
            memories = [call.memory if its else None for call, its in zip(rows, mine, strict=True)]
            batch = Batch(mine, memories, instructions, states, seeds, patched, covered)
            defense = self._loaded(fitted).defense
            with blamed(defense):
                hooks.guards[fitted] = _Guarded(defense, defense.guard(batch), self._tensor(mine))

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
        replies = []
        for row, call in enumerate(calls):
            verdict = hooks.guards[call.defense].guard.verdict(row) if call.defense else Verdict()
            if self._remote and self._remote.unjudged[row]:  # by a defense behind the server
                verdict = verdict._replace(unjudged=True)
            activations = pooled[row] if pooled is not None and call.wants_activations else None
            replies.append(Reply(actions[row], activations=activations, **verdict._asdict()))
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
        edits = self._loaded(call.defense).defense.edits() if call.defense else set()
        return call.wants_activations or "residual" in edits

    def _tensor(self, rows: list) -> Tensor:
        return torch.from_numpy(np.array(rows)).to(self.device)


class _Guarded(NamedTuple):
    defense: Defense
    guard: Guard
    rows: Tensor  # a flag for each row of the batch


class _Guards(Hooks):
    """Lets each defense edit its own rows, and records pooled activations before any edit."""

    def __init__(self, records: bool) -> None:
        self.records = records
        self.guards: dict[FittedDefense, _Guarded] = {}
        self.pooled: list[Tensor] = []

    def pixels(self, images: Tensor) -> Tensor:
        return self._edited(images, lambda guard, x: guard.pixels(x))

    def vision(self, layer: int, hidden: Tensor) -> Tensor:
        return self._edited(hidden, lambda guard, x: guard.vision(layer, x))

    def tokens(self, tokens: Tensor) -> Tensor:
        return self._edited(tokens, lambda guard, x: guard.tokens(x))

    def residual(self, layer: int, hidden: Tensor, valid: Tensor) -> Tensor:
        if self.records:
            self.pooled.append(pool(hidden, valid))
        return self._edited(hidden, lambda guard, x: guard.residual(layer, x, valid))

    def _edited(self, original: Tensor, edit: Callable[[Guard, Tensor], Tensor]) -> Tensor:
        result = original
        for defense, guard, mine in self.guards.values():
            if defense.is_built_in() or not defense.overrides("guard"):
                edited = edit(guard, original)
            else:
                # It gets a copy, since an edit in place would reach the other defenses' rows.
                with blamed(defense):
                    edited = edit(guard, original.clone())
            if edited is not original:
                # The layout stays as it was, since kernels that round alike are chosen by it.
                result = result.clone()
                result[mine] = edited[mine]
        return result
