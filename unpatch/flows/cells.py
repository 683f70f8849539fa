"""A config's cells. Asking for their episodes draws in just the stages that they need."""

import itertools
from collections.abc import Iterator

from unpatch.config.schema import TUNE, DefenseConfig, FalsePositiveRate, Strength, Threshold
from unpatch.flows.arms import Arm, fitted_on, random_control, rows_of
from unpatch.flows.bench import Attack, Bench
from unpatch.flows.probe import probe, threshold_for
from unpatch.flows.session import Session
from unpatch.flows.tune import tune
from unpatch.store.view import Row


def evaluation_rows(session: Session, bench: Bench) -> list[Row]:
    config = session.config
    arms = (
        arm
        for attack in bench.attacks.values()
        for exposure in config.exposures
        for defense in config.defenses
        for arm in _arms(session, bench, attack, exposure, defense)
    )
    rows = (
        row
        for arm in arms
        for row in rows_of(session, bench, arm, "eval", config.episodes_per_task)
    )
    # Settings may come to the same cell: several thresholds do, for a defense without a gate.
    return list({row.identity: row for row in rows}.values())


def _arms(
    session: Session, bench: Bench, attack: Attack, exposure: str, defense: DefenseConfig
) -> Iterator[Arm]:
    if defense.kind == "none":
        yield Arm(attack, exposure, defense)
        return
    config, gated = session.config, defense.kind == "gated"
    source = fitted_on(session, bench, attack, defense)
    for strength, rule in itertools.product(
        defense.strength or config.strength, defense.threshold or config.threshold
    ):
        # As in the paper, `always` and `oracle` take the λ that suits the gated defense.
        threshold = _threshold(session, bench, source, rule) if gated or strength == TUNE else None
        value = _strength(strength, exposure)
        if value is None or (gated and threshold is None):
            given = ((name, _strength(strength, name) or 0.0) for name in config.tuning_exposures)
            fixed = None if value is None else tuple(given)
            tuned = tune(session, bench, source, random_control(defense), fixed, threshold)
            value, threshold = tuned.strength if value is None else value, tuned.threshold
        assert value is not None
        yield Arm(attack, exposure, defense, value, threshold if gated else None)


def _strength(strength: Strength, exposure: str) -> float | None:
    if isinstance(strength, dict):
        return strength[exposure]
    return None if isinstance(strength, str) else strength


def _threshold(session: Session, bench: Bench, attack: Attack, rule: Threshold) -> float | None:
    if isinstance(rule, FalsePositiveRate):
        return threshold_for(probe(session, bench, attack), rule.fpr)
    return None if isinstance(rule, str) else rule
