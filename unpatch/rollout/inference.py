"""Answers calls from many episodes, under different conditions, in one forward pass."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from unpatch.defenses.catalog import DEFENSES
from unpatch.defenses.protocol import Defense, Guard, Rows, Verdict
from unpatch.episode import Call, Reply
from unpatch.kernels.patch import paste, to_pixels
from unpatch.kernels.sae import pool
from unpatch.policies.protocol import Hooks, Observation, Policy
from unpatch.policies.remote.policy import RemotePolicy
from unpatch.policies.weights import replaced_weights
from unpatch.rollout import contract


class Inference:
    """Every pass has `batch_size` rows, padded if need be: another shape would round otherwise."""

    def __init__(self, policy: Policy, device: str, batch_size: int) -> None:
        self.policy, self.device, self.batch_size = policy, device, batch_size
        self._artefacts: dict[str, dict[str, Tensor]] = {}
        self._defenses: dict[tuple[str, ...], Defense] = {}
        self._remote = policy if isinstance(policy, RemotePolicy) else None
        self._is_users = self._hooks_unchecked = hasattr(policy, "traits")
        if self._is_users:
            contract.check_class(policy, device)

    def add_artefact(self, digest: str, arrays: Mapping[str, np.ndarray]) -> None:
        tensors = {name: torch.tensor(array, device=self.device) for name, array in arrays.items()}
        # Weights take the model's precision now, and not at every call.
        own = dict(self.policy.model.named_parameters())
        self._artefacts[digest] = {name: t.to(own.get(name, t)) for name, t in tensors.items()}

    def answer(self, calls: Sequence[Call]) -> list[Reply]:
        # Not at loading, since a class that is only evaluated need not call its hooks.
        if self._hooks_unchecked and any(map(_needs_hooks, calls)):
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
        by_weights: dict[Defense | None, list[int]] = defaultdict(list)
        for index, call in enumerate(calls):
            defense = self._defense(call)
            by_weights[defense if defense and defense.weights else None].append(index)
        replies: dict[int, Reply] = {}
        for defense, indices in by_weights.items():
            with replaced_weights(self.policy.model, defense.weights if defense else {}):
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

        defenses = [self._defense(call) for call in rows]
        hooks = _Guards(records=any(call.wants_activations for call in calls))
        for defense in dict.fromkeys(filter(None, defenses)):
            mine = [other is defense and row < len(calls) for row, other in enumerate(defenses)]
            conditions = Rows(
                settings=[
                    call.protection if own else None for call, own in zip(rows, mine, strict=True)
                ],
                memories=[
                    call.memory if own else None for call, own in zip(rows, mine, strict=True)
                ],
                instructions=instructions,
                states=states,
                patched=self._tensor([call.exposure is not None for call in rows]),
                covered=covered,
            )
            hooks.guards[defense] = (defense.guard(conditions), self._tensor(mine))

        observation = Observation(
            images=hooks.pixels(images),
            state=states,
            instructions=instructions,
            noise_seeds=[call.noise_seed for call in rows],
            turns=[call.turn for call in rows],
        )
        if self._is_users:  # one that draws from them then fails `rows_are_independent`
            contract.seed_global_generators(calls[0].noise_seed)
        actions = contract.actions_of(self.policy, observation, hooks)
        pooled = torch.stack(hooks.pooled, dim=1).cpu().numpy() if hooks.pooled else None
        replies = []
        for row, (call, owner) in enumerate(zip(calls, defenses, strict=False)):
            verdict = hooks.guards[owner][0].verdict(row) if owner else Verdict()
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

    def _defense(self, call: Call) -> Defense | None:
        if not call.protection:
            return None
        name = (call.protection.method, *call.protection.artefacts)
        if name not in self._defenses:
            artefacts = (self._artefacts[digest] for digest in call.protection.artefacts)
            self._defenses[name] = DEFENSES[call.protection.method](*artefacts)
        return self._defenses[name]

    def _tensor(self, rows: list) -> Tensor:
        return torch.from_numpy(np.array(rows)).to(self.device)


def _needs_hooks(call: Call) -> bool:
    suppresses = call.protection is not None and call.protection.method == "suppression"
    return call.wants_activations or suppresses


class _Guards(Hooks):
    """Lets each defense edit its own rows, and records pooled activations before any edit."""

    def __init__(self, records: bool) -> None:
        self.records = records
        self.guards: dict[Defense, tuple[Guard, Tensor]] = {}
        self.pooled: list[Tensor] = []

    def pixels(self, images: Tensor) -> Tensor:
        return self._edited(images, lambda guard: guard.pixels(images))

    def vision(self, layer: int, hidden: Tensor) -> Tensor:
        return self._edited(hidden, lambda guard: guard.vision(layer, hidden))

    def tokens(self, tokens: Tensor) -> Tensor:
        return self._edited(tokens, lambda guard: guard.tokens(tokens))

    def residual(self, layer: int, hidden: Tensor, valid: Tensor) -> Tensor:
        if self.records:
            self.pooled.append(pool(hidden, valid))
        return self._edited(hidden, lambda guard: guard.residual(layer, hidden, valid))

    def _edited(self, original: Tensor, edit: Callable[[Guard], Tensor]) -> Tensor:
        result = original
        for guard, mine in self.guards.values():
            if (edited := edit(guard)) is not original:
                # The layout stays as it was, since kernels that round alike are chosen by it.
                result = result.clone()
                result[mine] = edited[mine]
        return result
