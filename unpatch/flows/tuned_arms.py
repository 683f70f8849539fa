"""Gives an arm its λ and τ, drawing in the probe and tuning where the config asks for them."""

from unpatch.config.defense import (
    TUNE_EACH,
    DefenseConfig,
    FalsePositiveRate,
    Strength,
    Threshold,
)
from unpatch.episode import Protection
from unpatch.fields import BENIGN, PERSISTENT
from unpatch.flows.arms import Arm, protection_of
from unpatch.flows.other_run import Fitting, fitting_of
from unpatch.flows.patches import Attack
from unpatch.flows.probe import probe, threshold_for
from unpatch.flows.session import Session
from unpatch.flows.setup import Setup
from unpatch.flows.tune import tune


def final_protection(
    session: Session, setup: Setup, attack: Attack, defense: DefenseConfig
) -> Protection | None:
    """A defense as an adaptive patch meets it in evaluation."""
    arm = Arm(attack, PERSISTENT, defense)
    if defense.suppresses:
        strength, rule, exposure = session.config.setting_faced_by(attack.config)
        arm = tuned_arm(session, setup, arm._replace(exposure=exposure), strength, rule)
    return protection_of(session, setup, arm)


def tuned_arm(session: Session, setup: Setup, arm: Arm, strength: Strength, rule: Threshold) -> Arm:
    defense, gated = arm.defense, arm.defense.kind == "gated"
    fitting = fitting_of(session, setup, arm.attack, defense)
    value = _strength(strength, arm.exposure)
    # As in the paper, `always` and `oracle` take the λ that suits the gated defense.
    threshold = _threshold(fitting, rule) if gated or value is None else None
    if value is None or (gated and threshold is None):
        exposures = fitting.session.config.tuning_exposures
        given = ((name, _strength(strength, name) or 0.0) for name in exposures)
        fixed = None if value is None else tuple(given)
        only = arm.exposure if strength == TUNE_EACH and arm.exposure != BENIGN else None
        tuned = tune(*fitting, defense.tuned_as, fixed, threshold, only)
        value, threshold = tuned.strength if value is None else value, tuned.threshold
    assert value is not None
    return arm._replace(strength=value, threshold=threshold if gated else None)


def _strength(strength: Strength, exposure: str) -> float | None:
    if isinstance(strength, dict):
        return strength.get(exposure, 0.0)
    return None if isinstance(strength, str) else strength


def _threshold(fitting: Fitting, rule: Threshold) -> float | None:
    if isinstance(rule, FalsePositiveRate):
        return threshold_for(probe(*fitting), rule.fpr)
    return None if isinstance(rule, str) else rule
