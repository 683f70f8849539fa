"""An arm is an attack, an exposure and a defense with its settings: here it becomes episodes."""

from typing import NamedTuple

from unpatch.config.schema import BENIGN, PERSISTENT, DefenseConfig
from unpatch.episode import Episode, Protection
from unpatch.flows.attack import exposure
from unpatch.flows.bench import Attack, Bench
from unpatch.flows.feature import feature
from unpatch.flows.probe import probe
from unpatch.flows.session import Session
from unpatch.kernels.seeds import Split
from unpatch.store.view import Row

UNDEFENDED = DefenseConfig(kind="none")


class Arm(NamedTuple):
    attack: Attack
    exposure: str
    defense: DefenseConfig = UNDEFENDED
    strength: float = 0.0
    threshold: float | None = None


def rows_of(session: Session, bench: Bench, arm: Arm, split: Split, per_task: int) -> list[Row]:
    config = session.config
    plain = config.exposures == (BENIGN,) and not config.is_defended
    cell = bench.cell(
        split,
        attack="none" if plain else arm.attack.config.label,
        exposure=arm.exposure,
        defense=arm.defense.label,
        strength=arm.strength,
        threshold=arm.threshold,
    )
    protection = _protection(session, bench, arm)
    return [
        Row(
            cell,
            number,
            Episode(
                bench.rig,
                start,
                exposure(session, bench, arm.attack, arm.exposure, start),
                protection,
            ),
        )
        for number, start in bench.starts(split, per_task)
    ]


def fitted_on(session: Session, bench: Bench, attack: Attack, defense: DefenseConfig) -> Attack:
    """A defense is fitted on the attack it faces, unless it names another."""
    return (
        bench.attacks[session.config.attack_named(defense.fit_on).label]
        if defense.fit_on
        else attack
    )


def random_control(defense: DefenseConfig) -> str | None:
    return defense.label if defense.feature == "random" else None


def _protection(session: Session, bench: Bench, arm: Arm) -> Protection | None:
    """In its simplest form, so that arms which must act alike share their episodes."""
    mode: str = arm.defense.kind
    if mode == "oracle":
        mode = {BENIGN: "none", PERSISTENT: "always"}.get(arm.exposure, mode)
    if mode == "none" or arm.strength == 0:
        return None
    source = fitted_on(session, bench, arm.attack, arm.defense)
    artefacts = [feature(session, bench, source, random_control(arm.defense)).digest]
    if mode == "gated":
        artefacts.append(probe(session, bench, source).digest)
    return Protection("suppression", tuple(artefacts), mode, arm.strength, arm.threshold)
