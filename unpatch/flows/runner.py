"""Does a session's work: on Ray with independent stages side by side, or in this process."""

import contextlib
import functools
import importlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from unpatch.actors.cluster import ray_at
from unpatch.actors.pair import Pair, suits_a_pair
from unpatch.actors.pool import Pool
from unpatch.artefact import Artefact
from unpatch.config import Config
from unpatch.defenses.context import Job
from unpatch.errors import UnpatchError
from unpatch.flows.in_process import InProcessPool
from unpatch.flows.progress import console, progress_bar
from unpatch.flows.record import record_versions
from unpatch.flows.session import Session
from unpatch.flows.setup import Setup
from unpatch.flows.writer import EpisodeWriter
from unpatch.methods.parcel import Parcel
from unpatch.store.folder import RunFolder
from unpatch.store.view import Row

# Each task's starts run in blocks of ten. Scenes change seldom, yet a partial run has every task.
STARTS_PER_BLOCK = 10
EPISODES_PER_LOAD = 40  # with few cells, the later blocks are longer, to be worth loading a scene
MOST_AT_ONCE = 32
_SLOW_IMPORTS_OF_A_REPORT = (
    "unpatch.report.writing",
    "unpatch.report.figures",
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_pdf",
    "jinja2",
)


class Runner(Session, contextlib.AbstractContextManager["Runner"]):
    writes = True

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        address: str | None = None,
        in_process: bool = False,
    ) -> None:
        super().__init__(config, folder)
        for file in self.cache.tidy():
            console.print(f"{file} is damaged. It is set aside, and its episodes run again.")
        self.writer = EpisodeWriter(folder, self.cache)
        self._address, self._in_process = address, in_process
        self._pool: Pool | InProcessPool | Pair | None = None
        self._failure: BaseException | None = None
        self._thread = threading.local()
        self._told = -math.inf

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self.folder.path.outages.give_up()
        if self._pool:
            self._pool.stop()
            try:  # first, since a scheduler that has said SIGTERM will not wait for Ray
                self.writer.enter(self._pool.results(0))
                self.writer.write()
            finally:
                self._pool.join()

    @property
    def pool(self) -> Pool | InProcessPool:
        """The pool starts when there is first something for it to do."""
        with self.turn_at("pool"):
            self._check()
            if not self._pool and self._in_process:
                self._pool = InProcessPool(self.config.assets, self.config.renderer)
            if not self._pool:
                self._pool = self._pool_on_ray()
            assert not isinstance(self._pool, Pair)  # which does only a run's last work
            return self._pool

    def together[T](self, *stages: Callable[[], T]) -> list[T]:
        def guarded(stage: Callable[[], T]) -> T:
            try:
                self._check()
                return stage()
            except BaseException as error:
                raise self._stop(error) from None

        if len(stages) < 2 or self._in_process:
            return super().together(*stages)
        with ThreadPoolExecutor(MOST_AT_ONCE) as threads:
            return guarded(lambda: list(threads.map(guarded, stages)))  # type: ignore[arg-type,return-value]

    def rollouts(
        self, stage: str, setup: Setup, rows: Sequence[Row], is_last: bool = False
    ) -> bool:
        """If this `is_last` of the run's work, and there is little of it, it needs no Ray."""
        ticket, new = self.writer.expect(rows)
        if not ticket.awaited:
            return True
        pool = (self._pair_for(setup, len(new)) if is_last else None) or self.pool
        total = len({row.episode.key for row in rows})
        cells = len({row.cell for row in rows})
        new.sort(key=lambda row: (block_of(row.number, cells), _weights_of(row), row.number))
        blocks = itertools.groupby(new, lambda row: block_of(row.number, cells))
        with self._progress(stage, "episodes", total, total - ticket.awaited):
            episodes = [[row.episode for row in block] for _, block in blocks]
            pool.submit(setup.policy, episodes, self._needed_by(new))
            while ticket.awaited:
                self._check()
                pool.check()
                self.writer.enter(pool.results(0.1))
                self.reached(total - ticket.awaited - ticket.given_up)
            self.writer.write()  # waits, if another stage is writing these episodes
            self._check()
            self.reached(total - ticket.given_up)
        if ticket.given_up and rows[0].cell.split != "eval":
            raise self.incompleteness()
        return not ticket.given_up

    def artefact(self, job: Job, make: Callable[[], Mapping[str, Any]]) -> Artefact:
        with self.turn_at(job.key):
            if stored := self.store.get(job.kind, job.key):
                return self.hold(stored)
            with self._progress(job.stage, job.unit, job.amount, 0):
                made = self.store.put(job.kind, job.key, make())
                self.store.delete(f"{job.kind}-progress", job.key)
                self.reached(job.amount)
            return self.hold(made)

    def reached(self, done: int) -> None:
        """Moves the calling stage's progress bar."""
        state = self._thread.show(done)
        if time.monotonic() - self._told > 1:  # for `unpatch status`
            self._told = time.monotonic()
            self.folder.check_still_writer()
            with contextlib.suppress(UnpatchError):  # no result depends on it
                self.folder.write_json("progress.json", {"state": state})

    def incompleteness(self) -> UnpatchError:
        return UnpatchError(
            f"The run is incomplete: {len(self.writer.given_up)} episodes crashed every time, and "
            f"were not scored. Their tracebacks are in {self.folder.errors}. "
            "The same command tries them again."
        )

    def _pool_on_ray(self) -> Pool:
        config, ray = self.config, ray_at(self._address, self.workers)
        return Pool(
            ray, config.workers, config.assets, config.hung_after, console.print, config.renderer
        )

    def _pair_for(self, setup: Setup, episodes: int) -> Pair | None:
        """Returns a pair in place of the pool, if the pool has not started and would not pay."""
        config, is_settled = self.config, self._pool or self._in_process or self._address
        if is_settled or not suits_a_pair(setup.policy, episodes, config.renderer):
            return None
        self._pool = Pair(
            config.assets, config.hung_after, self._pool_on_ray, console.print, _import_report
        )
        return self._pool

    def _needed_by(self, rows: Sequence[Row]) -> dict[str, Any]:
        """The artefacts and defenses that a policy must be sent, by the names that episodes use."""
        digests = {digest for row in rows for digest in row.episode.artefacts}
        needed: dict[str, Any] = {digest: self.artefacts[digest].arrays for digest in digests}
        for text in {row.episode.defense.text for row in rows if row.episode.defense}:
            needed[text] = self.once(text, functools.partial(Parcel, self.defenses[text]))
        return needed

    def _stop(self, error: BaseException) -> BaseException:
        """Ends all stages. Returns the first error, since the others only follow from it."""
        self._failure = self._failure or error
        self.folder.path.outages.give_up()
        if self._pool:
            self._pool.stop()
        return self._failure

    def _check(self) -> None:
        if self._failure:
            raise self._failure

    @contextlib.contextmanager
    def _progress(self, stage: str, unit: str, total: int, done: int) -> Iterator[None]:
        self.once(record_versions, lambda: record_versions(self.folder))
        outer = getattr(self._thread, "show", None)  # of a stage that runs this one in its thread
        # In this process a debugger may stop the run, and live bars would redraw over its prompt.
        with progress_bar(stage, unit, total, done, not self._in_process) as self._thread.show:
            self._told = -math.inf
            self.reached(done)
            yield
        self._thread.show = outer


def block_of(start_number: int, cells: int) -> int:
    """The block in which a start runs. All tasks and cells finish one before the next begins."""
    later = max(STARTS_PER_BLOCK, EPISODES_PER_LOAD // cells)
    return 1 + (start_number - STARTS_PER_BLOCK) // later


def _import_report() -> None:
    for module in _SLOW_IMPORTS_OF_A_REPORT:
        importlib.import_module(module)


def _weights_of(row: Row) -> str:
    """Sorts episodes with other weights together, since a batch that mixes them runs twice."""
    defense = row.episode.defense
    return defense.text if defense and defense.brings_weights else ""
