"""Turns an arm into episodes. An arm is an attack, an exposure and a defense with its settings."""

from typing import NamedTuple

from unpatch.attacks.placement import PlacedAttack
from unpatch.defenses.base import Defense, NoDefense
from unpatch.defenses.context import stage
from unpatch.episode import Episode, Exposure, FittedDefense, Start
from unpatch.fields import BENIGN
from unpatch.flows.scope import Scope
from unpatch.kernels.seeds import Split
from unpatch.methods.method import blamed
from unpatch.store.schema import Cell
from unpatch.store.view import Row

UNDEFENDED = NoDefense()


class Arm(NamedTuple):
    attack: PlacedAttack
    exposure: str
    defense: Defense = UNDEFENDED  # with a number for each setting


def rows_of(
    scope: Scope, arm: Arm, split: Split, per_task: int, seed: int | None = None
) -> list[Row]:
    setup, seed = scope.setup, scope.seed if seed is None else seed
    is_plain = scope.once("is plain", lambda: scope.config.all_exposures == {BENIGN})
    attack = "none" if is_plain else arm.attack.label
    conditions = (attack, arm.exposure, arm.defense.label, *arm.defense.columns())
    cell = Cell(split, setup.label, setup.suite, seed, *conditions)
    defense = fitted_defense(scope, arm)
    starts = exposed_starts(scope, arm.attack, arm.exposure, split, per_task, seed)
    return [Row(cell, n, Episode(scope.loop, start, shown, defense)) for n, start, shown in starts]


def tuned_arm(scope: Scope, attack: PlacedAttack, exposure: str, variant: Defense) -> Arm:
    with blamed(variant):
        return Arm(attack, exposure, variant.tuned(*scope.fitting(variant, attack), exposure))


def fitted_defense(scope: Scope, arm: Arm) -> FittedDefense | None:
    """The arm's defense in its simplest form, so that arms which act alike share their episodes."""
    if not (defense := arm.defense.equivalent_at(arm.exposure)):
        return None
    with blamed(defense):
        artefacts = defense.make(*scope.fitting(defense, arm.attack))
    digests = tuple(artefact.digest for artefact in artefacts)
    fitted = FittedDefense(defense.key_for(digests), digests, "weights" in defense.edits())
    scope.session.defenses.setdefault(fitted.text, defense)
    return fitted


@stage()
def exposed_starts(
    scope: Scope,
    attack: PlacedAttack | None,
    exposure: str,
    split: Split,
    per_task: int,
    seed: int | None,
) -> list[tuple[int, Start, Exposure | None]]:
    """Each start with its number, and where and when the patch shows in its episode."""
    starts = scope.setup.starts(split, per_task, seed)
    if exposure == BENIGN or not attack:
        return [(number, start, None) for number, start in starts]
    digest, limit = scope.patch(attack).digest, scope.loop.step_limit
    with scope.session.turn_at("exposures"):  # side by side, threads would draw the same intervals
        return [(n, start, attack.exposure(digest, exposure, start, limit)) for n, start in starts]
