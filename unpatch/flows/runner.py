"""Does a session's work on Ray, and writes down each result as it comes."""

import contextlib
import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unpatch.config import Config
from unpatch.episode import Episode, Outcome
from unpatch.errors import UnpatchError
from unpatch.flows.bench import Bench
from unpatch.flows.progress import progress_bar
from unpatch.flows.session import Job, Session
from unpatch.store.artefacts import Artefact
from unpatch.store.files import write_atomically
from unpatch.store.folder import RunFolder
from unpatch.store.view import EpisodeView, Row

if TYPE_CHECKING:
    from unpatch.actors.pool import Pool

# Each task's starts run ten at a time: few scene changes, yet a partial run covers every task.
STARTS_PER_WAVE = 10
FIRST_WRITE_SECONDS, LATER_WRITE_SECONDS = 3.0, 30.0


class Runner(Session):
    def __init__(
        self, config: Config, folder: RunFolder, assets: Path, cleanup: contextlib.ExitStack
    ) -> None:
        super().__init__(config, folder)
        self.cache.discard_orphans()
        self.view = EpisodeView(folder.episodes, self.cache)
        self.rows: list[Row] = []
        self.incomplete = 0
        self._assets, self._cleanup = assets, cleanup
        self.reached: Callable[[int], None] = lambda done: None  # moves the current progress bar

    @functools.cached_property
    def pool(self) -> "Pool":
        """Ray starts when there is first something for it to do."""
        from unpatch.actors.local_ray import local_ray

        self._cleanup.enter_context(local_ray(self.workers))
        from unpatch.actors.pool import Pool

        return Pool(self.workers, self._assets)

    def rollouts(self, stage: str, bench: Bench, rows: Sequence[Row]) -> bool:
        self.rows += rows
        self.view.show(row for row in rows if row.episode in self.cache)
        awaited: dict[str, list[Row]] = defaultdict(list)
        for row in rows:
            if row.episode not in self.cache:
                awaited[row.episode.key].append(row)
        if not awaited:
            return True
        pool, total = self.pool, len({row.episode.key for row in rows})
        done = total - len(awaited)
        with self._progress(stage, "episodes", total, done):
            self._run(bench, awaited, done)
        for crash in pool.given_up:
            write_atomically(
                self.folder.path / "errors" / f"{crash.key}.txt", crash.message.encode()
            )
        self.incomplete += len(pool.given_up)
        if pool.given_up and rows[0].cell.split != "eval":
            raise self.incompleteness()
        return not pool.given_up

    def artefact(self, job: Job, make: Callable[[Any], Mapping[str, Any]]) -> Artefact:
        if stored := self.store.get(job.kind, job.key):
            return self.hold(stored)
        with self._progress(job.stage, job.unit, job.amount, 0):
            made = self.store.put(job.kind, job.key, make(self))
            self.reached(job.amount)
        return self.hold(made)

    def incompleteness(self) -> UnpatchError:
        return UnpatchError(
            f"The run is incomplete: {self.incomplete} episodes crashed every time, and were not "
            f"scored. Their tracebacks are in {self.folder.path / 'errors'}. "
            "The same command tries them again."
        )

    def _run(self, bench: Bench, awaited: dict[str, list[Row]], done: int) -> None:
        waves: dict[int, list[Episode]] = defaultdict(list)
        for row in sorted((rows[0] for rows in awaited.values()), key=lambda row: row.number):
            waves[row.number // STARTS_PER_WAVE].append(row.episode)
        digests = {digest for rows in awaited.values() for digest in rows[0].episode.artefacts}
        artefacts = {digest: self.artefacts[digest].arrays for digest in digests}

        unwritten: list[Outcome] = []

        def write() -> None:
            outcomes, unwritten[:] = list(unwritten), []
            if outcomes:
                self.cache.add(outcomes)
                self.view.show(row for outcome in outcomes for row in awaited[outcome.key])

        started = written = time.monotonic()
        try:
            for outcomes in self.pool.run(bench.policy, list(waves.values()), artefacts):
                unwritten += outcomes
                done += len(outcomes)
                self.reached(done)
                # A long stage writes less often, to keep its files few.
                now = time.monotonic()
                if now - written > min(
                    FIRST_WRITE_SECONDS + (now - started) / 50, LATER_WRITE_SECONDS
                ):
                    write()
                    written = now
        finally:
            write()

    @contextlib.contextmanager
    def _progress(self, stage: str, unit: str, total: int, done: int) -> Iterator[None]:
        told = -math.inf

        def reached(done: int) -> None:
            nonlocal told
            state = show(done)
            if time.monotonic() - told > 1:  # for `unpatch status`
                self.folder.write_json("progress.json", {"state": state})
                told = time.monotonic()

        with progress_bar(stage, unit, total, done) as show:
            self.reached = reached
            reached(done)
            yield
