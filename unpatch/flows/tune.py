"""Tunes λ and τ in closed loop: the gated defense against no defense, on paired fresh layouts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from scipy.special import expit

from unpatch.config.defense import DefenseConfig
from unpatch.errors import UnpatchError
from unpatch.flows.arms import Arm, rows_of
from unpatch.flows.feature import feature
from unpatch.flows.patches import Attack
from unpatch.flows.probe import logits_worth_trying, probe
from unpatch.flows.session import Job, Session, keys_of, once, recipe_key, unknown
from unpatch.flows.setup import Setup
from unpatch.kernels.search import Range, Trial, ask, winner
from unpatch.kernels.seeds import derive_seed
from unpatch.report.words import number
from unpatch.store.view import Row

Strengths = tuple[tuple[str, float], ...]  # λ by exposure


class Tuned(NamedTuple):
    strength: float | None  # None where it was given
    threshold: float


@once
def tune(
    session: Session,
    setup: Setup,
    attack: Attack,
    defense: DefenseConfig,
    strengths: Strengths | None,
    threshold: float | None,
    exposure: str | None,
) -> Tuned:
    """Searches for whichever of `strengths` and `threshold` is None.

    The winner is the best at `exposure`, or without one over all that the search runs under.
    """
    return _study(session, setup, attack, defense, strengths, threshold).conclude(exposure)


@once
def _study(session: Session, *question: Any) -> _Study:
    study = _Study(session, *question)
    study.run()
    return study


@dataclass
class _Study:
    session: Session
    setup: Setup
    attack: Attack
    defense: DefenseConfig
    strengths: Strengths | None
    threshold: float | None

    def run(self) -> None:
        config = self.session.config.tuning
        if config.method == "grid" and self.threshold is None:  # the config's own is checked
            raise UnpatchError(
                f"threshold: {self.session.folder.path} tunes on a grid, which finds no τ. "
                "Give the defense the threshold that it has there."
            )
        self.exposures = self.session.config.tuning_exposures
        self.fitted, self.probe = self.session.together(
            lambda: feature(self.session, self.setup, self.attack, self.defense),
            lambda: probe(self.session, self.setup, self.attack),
        )
        self.baseline = [self._rows(Arm(self.attack, name)) for name in self.exposures]
        self.complete = True
        self.trials: list[Trial] = []
        self.candidates: list[dict[str, float]] = []  # in a plan, also those yet to be run
        if config.method == "grid":
            self._try([{"strength": strength} for strength in config.grid])
        else:
            for first in range(0, config.trials, config.round_size):
                self._try(self._ask(first, min(config.round_size, config.trials - first)))

    def _ask(self, first: int, count: int) -> list[dict[str, float]]:
        """A round is stored once asked, so that a resumed run tries the very same values."""
        config = self.session.config.tuning
        known = self.complete and bool(self.probe.arrays)
        space = {}
        if self.strengths is None:
            space["strength"] = Range(*config.strength_range, log=True)
        if self.threshold is None:
            space["logit"] = Range(*logits_worth_trying(self.probe)) if known else Range(0, 0)
        seed = derive_seed("tuning", self.setup.seed, first)
        question = (space, self.trials, config.max_benign_loss, count, seed)

        def make(runner: Any) -> dict[str, Any]:
            asked = ask(*question)
            return {name: [parameters[name] for parameters in asked] for name in space}

        key = recipe_key(
            question, known, self.fitted.digest, self.probe.digest, keys_of(self.baseline[0])
        )
        stored = self.session.artefact(Job("tune", "round", key, count, "trials", 0.1), make)
        if not stored.arrays:
            return [dict.fromkeys(space, unknown(key, n)) for n in range(count)]
        return [{name: float(stored[name][n]) for name in space} for n in range(count)]

    def _try(self, candidates: list[dict[str, float]]) -> None:
        arms = [[self._rows(self._arm(c, name)) for name in self.exposures] for c in candidates]
        self.complete &= self._run(self.baseline, *arms)
        self.candidates += candidates
        if self.complete:
            self.trials += [
                Trial(
                    c,
                    self._success(*attacked),
                    self._success(self.baseline[0]) - self._success(benign),
                )
                for c, (benign, *attacked) in zip(candidates, arms, strict=True)
            ]

    def _run(self, *trials: list[list[Row]]) -> bool:
        rows = [row for trial in trials for cell in trial for row in cell]
        return self.session.rollouts("tune", self.setup, rows)

    def _arm(self, parameters: dict[str, float], exposure: str) -> Arm:
        strength = dict(self.strengths)[exposure] if self.strengths else parameters["strength"]
        return Arm(self.attack, exposure, self.defense, strength, self._threshold(parameters))

    def _threshold(self, parameters: dict[str, float]) -> float:
        return float(expit(parameters["logit"])) if self.threshold is None else self.threshold

    def _rows(self, arm: Arm) -> list[Row]:
        return rows_of(
            self.session, self.setup, arm, "tune", self.session.config.tuning.episodes_per_task
        )

    def _success(self, *cells: list[Row]) -> float:
        outcomes = [self.session.cache.succeeded(row.episode) for cell in cells for row in cell]
        return sum(outcomes) / len(outcomes)

    def conclude(self, exposure: str | None) -> Tuned:
        """At an exposure that the search did not run under, its trials are run there now."""
        exposures = [exposure] if exposure else self.exposures[1:]
        baseline = [self._rows(Arm(self.attack, name)) for name in exposures]
        arms = [[self._rows(self._arm(c, name)) for name in exposures] for c in self.candidates]
        if not (self._run(baseline, *arms) and self.complete):
            value = unknown(self.fitted.digest, self.strengths, self.threshold, exposure)
            threshold = value if self.threshold is None else self.threshold
            return Tuned(None if self.strengths else value, threshold)
        scored = [
            trial._replace(attacked_success=self._success(*cells))
            for trial, cells in zip(self.trials, arms, strict=True)
        ]
        undefended, attack = self._success(*baseline), self.attack.config.label
        name = " ".join(filter(None, [attack, exposure and f"at exposure {exposure}"]))
        name += f" with {self.defense.name}" if self.defense.name else ""
        tuned, text = self._choice(name, scored, undefended)
        trials = [
            {
                "strength": trial.parameters.get("strength"),
                "threshold": self._threshold(trial.parameters),
                "attacked_success": trial.attacked_success,
                "benign_loss": trial.benign_loss,
            }
            for trial in scored
        ]
        facts = tuned._asdict() | {"undefended_success": undefended, "trials": trials}
        self.session.found(self.setup, text, about="tuning", attack=attack, subject=name, **facts)
        return tuned

    def _choice(self, name: str, trials: list[Trial], undefended: float) -> tuple[Tuned, str]:
        """The setting to evaluate, and a sentence that says why."""
        cap = self.session.config.tuning.max_benign_loss
        if not (best := winner(trials, cap)):
            threshold = 1.0 if self.threshold is None else self.threshold
            return Tuned(None if self.strengths else 0.0, threshold), (
                f"Tuning for {name}: every trial lost more than {100 * cap:g} points of benign "
                f"success, so the defense is off ({'τ = 1' if self.strengths else 'λ = 0'})."
            )
        tuned = Tuned(best.parameters.get("strength"), self._threshold(best.parameters))
        setting = "" if tuned.strength is None else f"λ = {tuned.strength:.3g}, "
        setting += f"τ = {number(tuned.threshold)}"
        success = f"{best.attacked_success:.0%} against {undefended:.0%} undefended"
        if best.attacked_success > undefended:
            return tuned, (
                f"Tuned for {name}: {setting}. On development layouts, attacked success {success}."
            )
        # Switched off, its cells would only repeat the undefended ones, and measure no detection.
        return tuned, (
            f"Tuning for {name}: no setting helped. On development layouts, the best attacked "
            f"success within the cap on benign loss was {success}. That trial is "
            f"evaluated all the same: {setting}."
        )
