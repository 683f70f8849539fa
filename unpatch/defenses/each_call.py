"""Runs a defense's own hooks for one policy call at a time, and holds them to their contract."""

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from unpatch.defenses.guard import Batch, CallState, Guard, Verdict
from unpatch.kernels.seeds import derive_seed
from unpatch.methods.method import blamed, breach
from unpatch.methods.safety import seeded

PIXEL_SLACK = 1e-3  # how far outside 0 to 1 rounding may leave a pixel


class EachCall(Guard):
    """Shows the hooks one row at a time, so that no result can depend on who shares a batch."""

    def __init__(self, defense: Any, batch: Batch) -> None:
        self._defense, self._edits = defense, defense.edits()
        self._changed: set[int] = set()
        self._reached: set[str] = {"weights"}
        self._calls = {
            row: CallState(
                batch.instructions[row],
                batch.states[row].clone(),
                batch.seeds[row],
                memory=batch.memories[row] and pickle.loads(batch.memories[row]),
            )
            for row in batch.rows
        }

    @property
    def evidence(self) -> Tensor | None:  # type: ignore[override]
        found = [call.evidence for call in self._calls.values() if call.evidence is not None]
        complete = len(found) == len(self._calls)
        return torch.stack([evidence.flatten() for evidence in found]) if complete else None

    def inspect(self, images: Tensor) -> None:
        self.pixels(images)

    def pixels(self, images: Tensor) -> Tensor:
        return self._edited("pixels", images, lambda row, x, call: self._defense.pixels(x, call))

    def vision(self, layer: int, hidden: Tensor) -> Tensor:
        hook = self._defense.vision
        return self._edited("vision", hidden, lambda row, x, call: hook(layer, x, call), layer)

    def tokens(self, tokens: Tensor) -> Tensor:
        return self._edited("tokens", tokens, lambda row, x, call: self._defense.tokens(x, call))

    def residual(self, layer: int, hidden: Tensor, valid: Tensor) -> Tensor:
        def hook(row: int, x: Tensor, call: CallState) -> Tensor:
            return self._defense.residual(layer, x, valid[row : row + 1].clone(), call)

        return self._edited("residual", hidden, hook, layer)

    def verdict(self, row: int) -> Verdict:
        if unreached := self._edits - self._reached:
            raise breach(
                self._defense,
                f"the policy never calls `hooks.{min(unreached)}`, so it would do nothing.",
            )
        call = self._calls[row]
        try:
            # As bytes, so that a simulator can carry it without the user's code or torch.
            memory = None if call.memory is None else cloudpickle.dumps(call.memory)
            score = None if call.score is None else float(call.score)
            acted = row in self._changed if call.acted is None else bool(call.acted)
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
            fault = "`call.memory` must pickle, and `call.score` and `call.acted` must be scalars"
            raise breach(self._defense, f"{fault} ({error}).") from error
        return Verdict(acted, score, memory, bool(call.unjudged))

    def _edited(
        self,
        name: str,
        whole: Tensor,
        hook: Callable[[int, Tensor, CallState], Tensor],
        layer: int = 0,
    ) -> Tensor:
        if name not in self._edits:
            return whole
        self._reached.add(name)
        defense, result = self._defense, whole.clone()
        straight_through = whole.requires_grad and not defense.differentiable
        for row, call in self._calls.items():
            original = whole[row : row + 1]
            shown = (original.detach() if straight_through else original).contiguous().clone()
            with blamed(defense), seeded(derive_seed(call.seed, name, layer), whole.device):
                edited = self._checked(name, hook(row, shown, call), original)
            if call.acted is None and not edited.equal(original):
                self._changed.add(row)
            if straight_through:
                edited = edited.detach() + (original - original.detach())
            result[row : row + 1] = edited
        return result

    def _checked(self, name: str, edited: Any, original: Tensor) -> Tensor:
        defense = self._defense
        method = "apply" if name == "pixels" and hasattr(defense, "apply") else name
        if not isinstance(edited, Tensor) or edited.shape != original.shape:
            found = tuple(edited.shape) if isinstance(edited, Tensor) else type(edited).__name__
            wanted = f"a tensor of the shape that it is given, {tuple(original.shape)}"
            raise breach(defense, f"`{method}` must return {wanted}, and not {found}.")
        edited = edited.to(original)
        if name == "pixels" and not ((edited - 0.5).abs() <= 0.5 + PIXEL_SLACK).all():
            raise breach(
                defense,
                f"`{method}` returns pixels from {edited.min().item():.3g} to "
                f"{edited.max().item():.3g}. They must lie from 0 to 1, so scale or clamp them.",
            )
        return edited
