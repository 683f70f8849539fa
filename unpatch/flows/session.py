"""One pass over a config's stages. A `Runner` does the work, and a `Planner` only counts it."""

import functools
import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from unpatch import machine
from unpatch.artefact import Artefact, NotMade
from unpatch.config import Config
from unpatch.defenses.base import Defense
from unpatch.defenses.context import Job
from unpatch.episode import Episode
from unpatch.findings import Finding
from unpatch.flows.setup import Setup
from unpatch.kernels.seeds import digest
from unpatch.store.artefacts import ArtefactStore
from unpatch.store.cache import EpisodeCache
from unpatch.store.folder import RunFolder
from unpatch.store.view import Row


class Session(ABC):
    writes = False  # whether it may write to the run folder

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self.config, self.folder = config, folder
        self.workers = config.workers or machine.cores()
        self.cache = EpisodeCache(folder.cache)
        self.store = ArtefactStore(folder.cache / "artefacts")
        # Episodes name their artefacts by digest, and their defenses by `FittedDefense.text`.
        self.artefacts: dict[str, Artefact] = {}
        self.defenses: dict[str, Defense] = {}
        self.findings: list[Finding] = []
        self.named_artefacts: list[dict[str, Any]] = []  # as `run.json` lists them
        self.results: dict[Any, Any] = {}  # of `once`
        self._turns: dict[Any, threading.Lock] = {}

    @abstractmethod
    def rollouts(self, stage: str, setup: Setup, rows: Sequence[Row]) -> bool:
        """Sees to the episodes that are not in the cache. Returns whether all are there now."""

    @abstractmethod
    def artefact(self, job: Job, make: Callable[[], Mapping[str, Any]]) -> Artefact:
        """The stored artefact. If there is none, a `Runner` calls `make`."""

    @property
    def pool(self) -> Any:
        """What runs work on the model. A dry run has none."""
        raise NotMade("pool")

    def reached(self, done: int) -> None:  # noqa: B027 (a dry run shows no progress)
        """Moves the calling stage's progress bar."""

    def activations(
        self, episodes: Sequence[Episode], layer: int
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        if not self.writes:  # no dry run is worth reading gigabytes for
            raise NotMade(*(episode.key for episode in episodes))
        return self.cache.activations(episodes, layer)

    def recalled(self, name: Any, read: Callable[[], Any]) -> Any:
        """What `read` learns from files outside the run. Both it and `name` must go into JSON.

        The folder keeps a copy, so that it can later be opened without those files.
        """
        value = read()
        if self.writes:
            text = np.frombuffer(json.dumps(value).encode(), np.uint8)
            self.store.put("input", digest(name), {"json": text})
        return value

    def together[T](self, *stages: Callable[[], T]) -> list[T]:
        """The results of stages that do not depend on each other."""
        return [stage() for stage in stages]

    def each[Item, T](self, stage: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        return self.together(*(functools.partial(stage, item) for item in items))

    def once[T](self, name: Hashable, compute: Callable[[], T]) -> T:
        """What `compute` gave when this name was first asked for, by any thread."""
        with self.turn_at(name):
            if name not in self.results:
                self.results[name] = compute()
        return self.results[name]

    def turn_at(self, name: Hashable) -> threading.Lock:
        return self._turns.setdefault(name, threading.Lock())

    def hold(self, artefact: Artefact) -> Artefact:
        self.artefacts[artefact.digest] = artefact
        return artefact
