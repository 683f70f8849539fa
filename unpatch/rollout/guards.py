"""Applies the defenses of one batch, each to its own rows, and finds those that act alike."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unpatch.defenses.base import Defense
from unpatch.defenses.guard import Guard
from unpatch.episode import Call, FittedDefense
from unpatch.kernels.sae import pool
from unpatch.kernels.transfer import stacked_on
from unpatch.methods.method import blamed
from unpatch.policies.protocol import Hooks

_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Guarded:
    defense: Defense
    guard: Guard
    leads: list[int]  # the rows that keep its edits


class Guards(Hooks):
    """The hooks of one forward pass.

    Each row is edited by its call's own defense. The defenses of the call's riders are shown the
    same tensors. A rider whose defense would have left them just as they are, to the last bit and
    at every hook, has the same actions without a row of its own.

    Args:
        calls: The batch's calls, without padding.
        guards: The guard of each defense that a call or a rider has.
    """

    def __init__(self, calls: Sequence[Call], guards: dict[FittedDefense, Guarded]) -> None:
        self._calls, self._guards = calls, guards
        self._records = any(call.wants_activations for call in calls)
        self.pooled: list[Tensor] = []  # each layer's output, before it is edited
        # By row and rider's defense. They stay tensors, so that a GPU need not stop for them.
        self._differences: dict[tuple[int, FittedDefense | None], list[Tensor]] = {
            (row, rider.defense): [] for row, call in enumerate(calls) for rider in call.riders
        }

    def acts_alike(self, row: int, rider: FittedDefense | None) -> bool:
        return not any(self._differences[row, rider])

    def pixels(self, images: Tensor) -> Tensor:
        return self._edited(images, lambda guard, x: guard.pixels(x))

    def vision(self, layer: int, hidden: Tensor) -> Tensor:
        return self._edited(hidden, lambda guard, x: guard.vision(layer, x))

    def tokens(self, tokens: Tensor) -> Tensor:
        return self._edited(tokens, lambda guard, x: guard.tokens(x))

    def residual(self, layer: int, hidden: Tensor, valid: Tensor) -> Tensor:
        if self._records:
            self.pooled.append(pool(hidden, valid))
        return self._edited(hidden, lambda guard, x: guard.residual(layer, x, valid))

    def _edited(self, original: Tensor, edit: Callable[[Guard, Tensor], Tensor]) -> Tensor:
        result, edits = original, {}
        for fitted, guarded in self._guards.items():
            if has_foreign_guard(guarded.defense):
                # It gets a copy, since an edit in place would reach the other defenses' rows.
                with blamed(guarded.defense):
                    edited = edit(guarded.guard, original.clone())
            else:
                edited = edit(guarded.guard, original)
            if edited is not original:
                edits[fitted] = edited
                if guarded.leads:
                    # The layout stays as it was, since kernels that round alike are chosen by it.
                    result = original.clone() if result is original else result
                    leads = stacked_on(result.device, guarded.leads)
                    result[leads] = edited.to(result)[leads]
        for (row, rider), differences in self._differences.items() if edits else ():
            if rider in edits or self._calls[row].defense in edits:
                theirs = edits[rider][row].to(result) if rider in edits else original[row]
                differences.append((_bits(theirs) != _bits(result[row])).any())
        return result


def has_foreign_guard(defense: Defense) -> bool:
    """Whether a user's code is shown whole batches, which unpatch otherwise keeps from it."""
    return not defense.is_built_in() and defense.overrides("guard")


def memory_for(defense: Defense, memory: object) -> object:
    """A rider may be asked about again, so its memory must not be changed in place."""
    return copy.deepcopy(memory) if has_foreign_guard(defense) else memory


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_SAME_WIDTH[tensor.element_size()])
