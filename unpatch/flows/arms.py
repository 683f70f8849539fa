"""An arm is an attack, an exposure and a defense with its settings: here it becomes episodes."""

from typing import NamedTuple

from unpatch.config.defense import REPAIRING, DefenseConfig
from unpatch.episode import Episode, Protection
from unpatch.fields import BENIGN, PERSISTENT
from unpatch.flows.attack import exposed_starts
from unpatch.flows.feature import feature
from unpatch.flows.finetune import finetuned
from unpatch.flows.other_run import fitting_of
from unpatch.flows.patches import Attack
from unpatch.flows.probe import probe
from unpatch.flows.repair import scenery
from unpatch.flows.session import Session
from unpatch.flows.setup import Setup
from unpatch.kernels.seeds import Split
from unpatch.store.schema import Cell
from unpatch.store.view import Row

UNDEFENDED = DefenseConfig.model_validate({"kind": "none"})


class Arm(NamedTuple):
    attack: Attack
    exposure: str
    defense: DefenseConfig = UNDEFENDED
    strength: float = 0.0
    threshold: float | None = None


def rows_of(
    session: Session, setup: Setup, arm: Arm, split: Split, per_task: int, seed: int | None = None
) -> list[Row]:
    plain = session.config.all_exposures == {BENIGN}
    seed = setup.seed if seed is None else seed
    attack = "none" if plain else arm.attack.config.label
    conditions = (attack, arm.exposure, arm.defense.label, arm.strength, arm.threshold)
    cell = Cell(split, setup.label, setup.suite, seed, *conditions)
    protection = protection_of(session, setup, arm)
    starts = exposed_starts(session, setup, arm.attack, arm.exposure, split, per_task, seed)
    return [
        Row(cell, n, Episode(setup.loop, start, shown, protection)) for n, start, shown in starts
    ]


def protection_of(session: Session, setup: Setup, arm: Arm) -> Protection | None:
    """In its simplest form, so that arms which must act alike share their episodes."""
    mode: str = arm.defense.kind
    if mode == "oracle_mask" and arm.exposure == BENIGN:
        return None
    if mode == "finetune":
        return Protection(
            "weights", (finetuned(session, setup, arm.defense).digest,), "always", 1.0
        )
    if mode in REPAIRING:
        return Protection("repair", (scenery(session, setup, arm.defense).digest,), mode, 1.0)
    if mode in ("jpeg", "blur"):
        setting = arm.defense.quality if mode == "jpeg" else arm.defense.sigma
        return Protection("filter", (), mode, float(setting))
    if mode == "oracle":
        mode = {BENIGN: "none", PERSISTENT: "always"}.get(arm.exposure, mode)
    if mode == "none" or arm.strength == 0:
        return None
    fitting = fitting_of(session, setup, arm.attack, arm.defense)
    artefacts = [feature(*fitting, arm.defense.gated_twin).digest]
    if mode == "gated":
        artefacts.append(probe(*fitting).digest)
    return Protection("suppression", tuple(artefacts), mode, arm.strength, arm.threshold)
