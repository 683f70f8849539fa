"""Gives a suppressing defense its λ and τ, by the probe and by tuning where the config asks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scipy.special import expit

from unpatch.artefact import Artefact
from unpatch.attacks.placement import PlacedAttack
from unpatch.defenses.context import Context, stage, unknown_number
from unpatch.defenses.suppress.feature import feature
from unpatch.defenses.suppress.probe import logits_worth_trying, probe, threshold_by_rate
from unpatch.defenses.suppress.settings import (
    TUNE_EACH,
    FalsePositiveRate,
    Strength,
    SuppressionSettings,
)
from unpatch.errors import UnpatchError
from unpatch.fields import BENIGN
from unpatch.findings import TuningFinding
from unpatch.kernels.search import Range, Trial, winner
from unpatch.wording import number


@dataclass(frozen=True)
class StrengthAndThreshold:
    """The search for whichever of `strengths` and `threshold` is None."""

    attack: PlacedAttack = field(repr=False)
    gated: SuppressionSettings  # the defense that its trials run
    strengths: tuple[tuple[str, float], ...] | None  # λ by exposure
    threshold: float | None

    @property
    def names(self) -> Sequence[str]:
        return ["strength"] * (self.strengths is None) + ["logit"] * (self.threshold is None)

    def inputs(self, context: Context) -> Sequence[Artefact]:
        return context.together(
            lambda: feature(context, self.attack, self.gated.choice),
            lambda: probe(context, self.attack),
        )

    def space(self, context: Context) -> dict[str, Range]:
        ranges = {}
        if self.strengths is None:
            low, high = context.config.tuning.strength_range
            ranges["strength"] = Range(low, high, log=True)
        if self.threshold is None:
            ranges["logit"] = Range(*logits_worth_trying(probe(context, self.attack)))
        return ranges

    def grid(self, context: Context) -> list[dict[str, float]] | None:
        if context.config.tuning.method != "grid":
            return None
        if self.threshold is None:  # the config's own settings have been checked for this
            raise UnpatchError(
                f"threshold: {context.where} tunes on a grid, which finds no τ. "
                "Give the defense the threshold that it has there."
            )
        return [{"strength": strength} for strength in context.config.tuning.grid]

    def defense(self, values: Mapping[str, float], exposure: str) -> SuppressionSettings:
        strength = dict(self.strengths)[exposure] if self.strengths else values["strength"]
        return self.gated.at(strength, self.threshold_of(values))

    def threshold_of(self, values: Mapping[str, float]) -> float:
        return float(expit(values["logit"])) if self.threshold is None else self.threshold


def resolved(
    context: Context,
    attack: PlacedAttack,
    variant: SuppressionSettings,
    exposure: str,
    gated: SuppressionSettings,
) -> tuple[float, float | None]:
    """The variant's λ and τ at an exposure. If they are tuned, the trials run `gated`."""
    given, rule = variant.setting
    strength, threshold = _strength(given, exposure), None
    if (variant.uses_probe or strength is None) and not isinstance(rule, str):
        is_rate = isinstance(rule, FalsePositiveRate)
        threshold = threshold_by_rate(context, attack, rule.fpr) if is_rate else rule
    if strength is None or (variant.uses_probe and threshold is None):
        tried = ((name, _strength(given, name) or 0.0) for name in context.config.tuning_exposures)
        fixed = None if strength is None else tuple(tried)
        only = exposure if given == TUNE_EACH and exposure != BENIGN else None
        tuned = _tuned(context, StrengthAndThreshold(attack, gated, fixed, threshold), only)
        strength = tuned[0] if strength is None else strength
        threshold = tuned[1] if threshold is None else threshold
    return strength, threshold if variant.uses_probe else None


def _strength(strength: Strength, exposure: str) -> float | None:
    if isinstance(strength, dict):
        return strength.get(exposure, 0.0)
    return None if isinstance(strength, str) else strength


@stage(stand_in=lambda name: (unknown_number(name),) * 2)
def _tuned(context: Context, search: StrengthAndThreshold, exposure: str | None) -> tuple[Any, Any]:
    """The best λ and τ at `exposure` or, without one, over all that the search runs under."""
    trials, undefended = context.trials(search, exposure)
    name = " ".join(filter(None, [search.attack.label, exposure and f"at exposure {exposure}"]))
    name += f" with {search.gated.name}" if search.gated.name else ""
    cap = context.config.tuning.max_benign_loss
    (strength, threshold), text = _choice(search, name, trials, undefended, cap)
    tried: Any = [
        {
            "strength": trial.parameters.get("strength"),
            "threshold": search.threshold_of(trial.parameters),
            "attacked_success": trial.attacked_success,
            "benign_loss": trial.benign_loss,
        }
        for trial in trials
    ]
    finding = TuningFinding(
        text=text,
        attack=search.attack.label,
        subject=name,
        strength=strength,
        threshold=threshold,
        undefended_success=undefended,
        trials=tried,
    )
    context.note(finding)
    return strength, threshold


def _choice(
    search: StrengthAndThreshold, name: str, trials: list[Trial], undefended: float, cap: float
) -> tuple[tuple[float | None, float], str]:
    """The setting to evaluate, and a sentence that says why."""
    if not (best := winner(trials, cap, cost=lambda values: values.get("strength", 0))):
        threshold = 1.0 if search.threshold is None else search.threshold
        return (None if search.strengths else 0.0, threshold), (
            f"Tuning for {name}: every trial lost more than {100 * cap:g} points of benign "
            f"success, so the defense is off ({'τ = 1' if search.strengths else 'λ = 0'})."
        )
    strength, threshold = best.parameters.get("strength"), search.threshold_of(best.parameters)
    setting = ("" if strength is None else f"λ = {strength:.3g}, ") + f"τ = {number(threshold)}"
    success = f"{best.attacked_success:.0%} against {undefended:.0%} undefended"
    if best.attacked_success > undefended:
        text = f"Tuned for {name}: {setting}. On development layouts, attacked success {success}."
        return (strength, threshold), text
    # Switched off, its cells would only repeat the undefended ones, and measure no detection.
    return (strength, threshold), (
        f"Tuning for {name}: no setting helped. On development layouts, the best attacked "
        f"success within the cap on benign loss was {success}. That trial is "
        f"evaluated all the same: {setting}."
    )
