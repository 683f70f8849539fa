"""Tunes λ and τ in closed loop: the gated defense against no defense, on paired fresh layouts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from scipy.special import expit

from unpatch.config.defense import DefenseConfig
from unpatch.flows.arms import Arm, rows_of
from unpatch.flows.bench import Bench
from unpatch.flows.feature import feature
from unpatch.flows.patches import Attack
from unpatch.flows.probe import logits_worth_trying, probe
from unpatch.flows.session import Job, Session, keys_of, once, recipe_key, unknown
from unpatch.kernels.search import Range, Trial, ask, winner
from unpatch.kernels.seeds import derive_seed
from unpatch.store.view import Row

Strengths = tuple[tuple[str, float], ...]  # λ by exposure


class Tuned(NamedTuple):
    strength: float | None  # None where it was given
    threshold: float


@once
def tune(
    session: Session,
    bench: Bench,
    attack: Attack,
    defense: DefenseConfig,
    strengths: Strengths | None,
    threshold: float | None,
    exposure: str | None,
) -> Tuned:
    """Searches for whichever of `strengths` and `threshold` is None.

    The winner is the best over all attacked exposures, or at `exposure` if that is one of them.
    """
    study = _study(session, bench, attack, defense, strengths, threshold)
    return study.conclude(exposure if exposure in study.exposures[1:] else None)


@once
def _study(session: Session, *question: Any) -> _Study:
    study = _Study(session, *question)
    study.run()
    return study


@dataclass
class _Study:
    session: Session
    bench: Bench
    attack: Attack
    defense: DefenseConfig
    strengths: Strengths | None
    threshold: float | None

    def run(self) -> None:
        config = self.session.config.tuning
        self.exposures = self.session.config.tuning_exposures
        self.fitted, self.probe = self.session.together(
            lambda: feature(self.session, self.bench, self.attack, self.defense),
            lambda: probe(self.session, self.bench, self.attack),
        )
        self.baseline = [self._rows(Arm(self.attack, name)) for name in self.exposures]
        self.complete = True
        self.trials: list[Trial] = []
        self.cells: list[list[list[Row]]] = []  # by trial and exposure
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
        seed = derive_seed("tuning", self.bench.seed, first)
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
        rows = [row for trial in (self.baseline, *arms) for cell in trial for row in cell]
        self.complete &= self.session.rollouts("tune", self.bench, rows)
        if self.complete:
            self.cells += arms
            self.trials += [
                Trial(
                    c,
                    self._success(*attacked),
                    self._success(self.baseline[0]) - self._success(benign),
                )
                for c, (benign, *attacked) in zip(candidates, arms, strict=True)
            ]

    def _arm(self, parameters: dict[str, float], exposure: str) -> Arm:
        strength = dict(self.strengths)[exposure] if self.strengths else parameters["strength"]
        return Arm(self.attack, exposure, self.defense, strength, self._threshold(parameters))

    def _threshold(self, parameters: dict[str, float]) -> float:
        return float(expit(parameters["logit"])) if self.threshold is None else self.threshold

    def _rows(self, arm: Arm) -> list[Row]:
        return rows_of(
            self.session, self.bench, arm, "tune", self.session.config.tuning.episodes_per_task
        )

    def _success(self, *cells: list[Row]) -> float:
        outcomes = [self.session.cache.succeeded(row.episode) for cell in cells for row in cell]
        return sum(outcomes) / len(outcomes)

    def conclude(self, exposure: str | None) -> Tuned:
        if not self.complete:
            value = unknown(self.fitted.digest, self.strengths, self.threshold, exposure)
            return Tuned(None if self.strengths else value, self.threshold or value)
        cap, attack = self.session.config.tuning.max_benign_loss, self.attack.config.label
        at = [self.exposures.index(exposure)] if exposure else range(1, len(self.exposures))
        scored = [
            trial._replace(attacked_success=self._success(*(cells[n] for n in at)))
            for trial, cells in zip(self.trials, self.cells, strict=True)
        ]
        undefended = self._success(*(self.baseline[n] for n in at))
        name = " ".join(filter(None, [attack, exposure and f"at exposure {exposure}"]))
        name += f" with {self.defense.name}" if self.defense.name else ""
        if best := winner(scored, cap):
            tuned = Tuned(best.parameters.get("strength"), self._threshold(best.parameters))
            strength = "" if tuned.strength is None else f"λ = {tuned.strength:.3g}, "
            text = (
                f"Tuned for {name}: {strength}τ = {tuned.threshold:.3g}. On development layouts, "
                f"attacked success {best.attacked_success:.0%} against {undefended:.0%} undefended."
            )
        else:
            tuned = Tuned(
                None if self.strengths else 0.0, 1.0 if self.threshold is None else self.threshold
            )
            text = (
                f"Tuning for {name}: every trial lost more than {100 * cap:g} points of benign "
                f"success, so the defense is off ({'τ = 1' if self.strengths else 'λ = 0'})."
            )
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
        self.session.found(self.bench, text, about="tuning", attack=attack, subject=name, **facts)
        return tuned
