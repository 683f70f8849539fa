"""Walks a config's stages without running any, and counts what is done and what is left."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unpatch.artefact import Artefact
from unpatch.config import Config
from unpatch.defenses.context import Job
from unpatch.episode import ControlLoop
from unpatch.flows.session import Session
from unpatch.flows.setup import Setup
from unpatch.store.folder import RunFolder
from unpatch.store.view import Row

# Rough costs on one core with software rendering, in seconds.
STEP, STOCK_STEP, FRAME, DRAFT_FRAME, POLICY_CALL = 0.002, 0.01, 0.07, 0.006, 0.004
CALL_PER_PARAMETER = 5e-9  # for each camera
SHARE_OF_STEP_LIMIT = 0.65  # successes end early


@dataclass
class Stage:
    name: str
    unit: str
    done: int = 0
    to_do: int = 0
    seconds: float = 0.0


class Planner(Session):
    """The dry run."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        super().__init__(config, folder)
        self._stages: dict[tuple[str, str], Stage] = {}
        self._counted: set[str] = set()

    @property
    def stages(self) -> list[Stage]:
        return list(self._stages.values())

    def rollouts(self, stage: str, setup: Setup, rows: Sequence[Row]) -> bool:
        new = {row.episode.key: row.episode for row in rows if row.episode.key not in self._counted}
        self._counted.update(new)
        seconds = _episode_seconds(setup.loop, setup.policy.parameters) / self.workers
        for episode in new.values():
            self.count(stage, "episodes", 1, episode in self.cache, seconds)
        return all(row.episode in self.cache for row in rows)

    def artefact(self, job: Job, make: Callable[[], Mapping[str, Any]]) -> Artefact:
        stored = self.store.get(job.kind, job.key)
        self.count(job.stage, job.unit, job.amount, stored is not None, job.rough_seconds)
        # No stored episode names this stand-in, so all that depends on it counts as to do.
        return self.hold(stored) if stored else Artefact(f"unmade {job.key}")

    def count(self, name: str, unit: str, amount: int, done: bool, seconds: float) -> None:
        stage = self._stages.setdefault((name, unit), Stage(name, unit))
        if done:
            stage.done += amount
        else:
            stage.to_do += amount
            stage.seconds += seconds


def sensitivities(config: Config, setups: Sequence[Setup]) -> Iterator[str]:
    """Says, in sentences, how small a difference the config's cells could show."""
    # A run has no use for this, and SciPy is slow to import.
    from unpatch.kernels.paired import ALPHA, DISAGREEMENT, POWER, detectable_difference

    sizes = {
        part.episodes_per_task * len(setup.tasks)
        for part in config.parts
        for setup in setups
        if setup.suite in part.suites
    }
    for size in sorted(sizes, reverse=True):
        least = detectable_difference(size)
        difference = f"a difference of {100 * least:.1f} points" if least else "no difference"
        yield f"With {size} episodes a cell, a paired test can detect {difference}."
    yield (
        f"That is at {POWER:.0%} power and p < {ALPHA}, before Holm's correction, for arms that "
        f"disagree on {DISAGREEMENT:.0%} of starts."
    )


def _episode_seconds(loop: ControlLoop, parameters: int) -> float:
    if loop.simulator == "stock":
        step, call = STOCK_STEP + 2 * FRAME, POLICY_CALL
    else:
        frames = len(loop.view.cameras) * (DRAFT_FRAME if loop.view.draft else FRAME)
        step, call = STEP, POLICY_CALL + frames
    call += CALL_PER_PARAMETER * parameters * len(loop.view.cameras)
    return SHARE_OF_STEP_LIMIT * loop.step_limit * (step + call / loop.replan_every)
