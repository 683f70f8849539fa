"""Tunes a defense in closed loop: its trials against no defense, on paired fresh layouts."""

from typing import Any

from unpatch.artefact import NotMade
from unpatch.defenses.context import Job, Search, job_key, keys_of, stage, unknown_number
from unpatch.flows.arms import Arm, rows_of
from unpatch.flows.scope import Scope
from unpatch.kernels.search import Trial, ask
from unpatch.kernels.seeds import derive_seed
from unpatch.store.view import Row


@stage()
def study(scope: Scope, search: Search) -> Study:
    result, config = Study(scope, search), scope.config.tuning
    if grid := search.grid(scope):
        result.run(grid)
    for first in range(0, 0 if grid else config.trials, config.round_size):
        result.run(result.next_round(first, min(config.round_size, config.trials - first)))
    return result


class Study:
    """The trials of one search. In a dry run, those that have yet to run have stand-in values."""

    def __init__(self, scope: Scope, search: Search) -> None:
        self._scope, self._search = scope, search
        self._exposures = scope.config.tuning_exposures  # benign is the first
        self._inputs = [artefact.digest for artefact in search.inputs(scope)]
        self._baseline = [self._rows(None, exposure) for exposure in self._exposures]
        self._candidates: list[dict[str, float]] = []
        self._trials: list[Trial] = []  # of the candidates, as far as their episodes are done

    def next_round(self, first: int, count: int) -> list[dict[str, float]]:
        """A round is stored once it is asked for, so that a resumed run tries the same values."""
        scope, names = self._scope, self._search.names
        seed, cap = derive_seed("tuning", scope.seed, first), scope.config.tuning.max_benign_loss
        try:
            space: Any = self._search.space(scope)
        except NotMade:
            space = names
        question = (space, self._trials, cap, count, seed)

        def make() -> dict[str, Any]:
            asked = ask(*question)
            return {name: [values[name] for values in asked] for name in names}

        key = job_key(question, self._is_complete, *self._inputs, keys_of(self._baseline[0]))
        stored = scope.artefact(Job("tune", "round", key, count, "trials", 0.1), make)
        try:
            return [{name: float(stored[name][n]) for name in names} for n in range(count)]
        except NotMade:
            return [dict.fromkeys(names, unknown_number(key, n)) for n in range(count)]

    def run(self, candidates: list[dict[str, float]]) -> None:
        arms = [[self._rows(values, name) for name in self._exposures] for values in candidates]
        if self._are_done(self._baseline, *arms) and self._is_complete:
            for values, (benign, *attacked) in zip(candidates, arms, strict=True):
                lost = self._success(self._baseline[0]) - self._success(benign)
                self._trials.append(Trial(values, self._success(*attacked), lost))
        self._candidates += candidates

    def scored_at(self, exposure: str | None) -> tuple[list[Trial], float]:
        """At an exposure that the search did not run under, its trials are run there now."""
        exposures = [exposure] if exposure else self._exposures[1:]
        baseline = [self._rows(None, name) for name in exposures]
        arms = [[self._rows(values, name) for name in exposures] for values in self._candidates]
        if not (self._are_done(baseline, *arms) and self._is_complete):
            raise NotMade(*self._inputs)
        trials = [
            trial._replace(attacked_success=self._success(*cells))
            for trial, cells in zip(self._trials, arms, strict=True)
        ]
        return trials, self._success(*baseline)

    @property
    def _is_complete(self) -> bool:
        return len(self._trials) == len(self._candidates)

    def _rows(self, values: dict[str, float] | None, exposure: str) -> list[Row]:
        """The episodes of a trial or, without `values`, of no defense."""
        arm = Arm(self._search.attack, exposure)
        if values:
            arm = arm._replace(defense=self._search.defense(values, exposure))
        return rows_of(self._scope, arm, "tune", self._scope.config.tuning.episodes_per_task)

    def _are_done(self, *trials: list[list[Row]]) -> bool:
        rows = [row for trial in trials for cell in trial for row in cell]
        return self._scope.session.rollouts("tune", self._scope.setup, rows)

    def _success(self, *cells: list[Row]) -> float:
        cache = self._scope.session.cache
        outcomes = [cache.succeeded(row.episode) for cell in cells for row in cell]
        return sum(outcomes) / len(outcomes)
