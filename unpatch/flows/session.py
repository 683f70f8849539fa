"""What stages are written against. A `Runner` does the work; a `Planner` only counts it."""

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, NamedTuple

from unpatch import machine
from unpatch.config import Config
from unpatch.episode import BEHAVIOUR, Episode
from unpatch.flows.setup import Setup
from unpatch.kernels.seeds import derive_seed, digest
from unpatch.store.artefacts import Artefact, ArtefactStore
from unpatch.store.cache import EpisodeCache
from unpatch.store.folder import RunFolder
from unpatch.store.view import Row


class Job(NamedTuple):
    """The making of one artefact."""

    stage: str
    kind: str
    key: str
    amount: int = 1
    unit: str = "fits"
    rough_seconds: float = 1.0


class Session(ABC):
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self.config, self.folder = config, folder
        self.workers = config.workers or machine.cores()
        self.cache = EpisodeCache(folder.cache)
        self.store = ArtefactStore(folder.cache / "artefacts")
        self.artefacts: dict[str, Artefact] = {}  # by digest, for the episodes that name them
        self.findings: list[dict[str, Any]] = []
        self.stage_results: dict[Any, Any] = {}
        self._turns: dict[Any, threading.Lock] = {}

    def together[T](self, *stages: Callable[[], T]) -> list[T]:
        """The results of stages that do not depend on each other."""
        return [stage() for stage in stages]

    def each[Item, T](self, stage: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        return self.together(*(functools.partial(stage, item) for item in items))

    def turn_at(self, name: Any) -> threading.Lock:
        return self._turns.setdefault(name, threading.Lock())

    @abstractmethod
    def rollouts(self, stage: str, setup: Setup, rows: Sequence[Row]) -> bool:
        """Sees to the episodes that are not in the cache. True if all are there now."""

    @abstractmethod
    def artefact(self, job: Job, make: Callable[[Any], Mapping[str, Any]]) -> Artefact:
        """The stored artefact. If there is none, a `Runner` calls `make` with itself."""

    def hold(self, artefact: Artefact) -> Artefact:
        self.artefacts[artefact.digest] = artefact
        return artefact

    def found(self, setup: Setup, text: str, **facts: Any) -> None:
        """Records something for the report."""
        where = {"policy": setup.label, "suite": setup.suite, "seed": setup.seed}
        self.findings.append({"text": text} | where | facts)


def recipe_key(*ingredients: Any) -> str:
    """An artefact's key, from all that goes into it."""
    return digest(BEHAVIOUR, ingredients)


def unknown(*what: Any) -> float:
    """Stands, in a plan, for a λ or τ that is yet to be found. Each differs from every other."""
    return 1 + derive_seed(what) / 2**60


def episodes_of(rows: Sequence[Row]) -> list[Episode]:
    return [row.episode for row in rows]


def keys_of(rows: Sequence[Row]) -> list[str]:
    return [row.episode.key for row in rows]


def once[**P, T](
    stage: Callable[Concatenate[Session, P], T],
) -> Callable[Concatenate[Session, P], T]:
    """Stages ask for what they need; each is done once, however many ask."""

    @functools.wraps(stage)
    def remembered(session: Session, /, *arguments: P.args, **named: P.kwargs) -> T:
        name = (stage, arguments, tuple(named.items()))
        with session.turn_at(name):
            if name not in session.stage_results:
                session.stage_results[name] = stage(session, *arguments, **named)
        return session.stage_results[name]

    return remembered
