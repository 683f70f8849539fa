"""Which episode runs where next, and what becomes of one that goes wrong."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from unpatch.episode import Episode, Outcome
from unpatch.sim.tasks import Task

SCENES_KEPT = 4  # loaded at once in each simulator
ATTEMPTS = 4


class Crash(NamedTuple):
    """An infrastructure error. It says nothing about the policy, and is never scored."""

    key: str
    message: str


class Schedule:
    """Hands out episodes wave by wave, keeping each worker on the scenes it has loaded."""

    def __init__(self, waves: Sequence[Sequence[Episode]], workers: int) -> None:
        self._workers = workers
        self._waves: deque[dict[Task, deque[Episode]]] = deque()
        for wave in filter(None, waves):
            self._waves.append({})
            for episode in wave:
                self._waves[-1].setdefault(episode.start.task, deque()).append(episode)
        self.remaining = sum(map(len, waves))
        self._flying: dict[Hashable, dict[str, Episode]] = {}
        self._suspects: deque[Episode] = deque()
        self._crashes: Counter[str] = Counter()
        self._failed_once: set[str] = set()
        self.given_up: list[Crash] = []

    def flying(self, worker: Hashable) -> list[str]:
        return list(self._flying.get(worker, ()))

    def take(self, worker: Hashable, loaded: Sequence[Task], capacity: int) -> list[Episode]:
        """New episodes for a worker. `loaded` lists its scenes, the latest last."""
        flying = self._flying.setdefault(worker, {})
        if self._suspects or any(self._is_suspect(key) for key in flying):
            # An episode that has crashed twice runs alone, so that it takes no others with it.
            taken = [] if flying else [self._suspects.popleft()]
        else:
            fair_share = math.ceil(self.remaining / self._workers)
            taken, loaded = [], list(loaded)
            while self._waves and len(flying) + len(taken) < min(capacity, fair_share):
                task = self._next_task(loaded)
                others = [*flying.values(), *taken]
                scenes = {task, *(episode.start.task for episode in others)}
                # A stock environment holds one episode.
                if len(scenes) > SCENES_KEPT or (others and others[0].rig.simulator == "stock"):
                    break
                taken.append(self._pop(task))
                loaded.append(task)
        flying.update({episode.key: episode for episode in taken})
        return taken

    def settle(self, worker: Hashable, result: Outcome | Crash) -> Outcome | None:
        """The outcome if it stands; otherwise the episode is queued again, or given up."""
        episode = self._flying[worker].pop(result.key)
        if isinstance(result, Crash):
            self._crashes[result.key] += 1
            if self._crashes[result.key] >= ATTEMPTS:
                self.given_up.append(result)
                self.remaining -= 1
                return None
        elif result.reason and result.key not in self._failed_once:
            self._failed_once.add(result.key)  # NaNs and diverged physics count only if they repeat
        else:
            self.remaining -= 1
            return result
        if self._is_suspect(result.key):
            self._suspects.append(episode)
        else:
            self._waves.appendleft({episode.start.task: deque([episode])})
        return None

    def _is_suspect(self, key: str) -> bool:
        return self._crashes[key] >= 2

    def _next_task(self, loaded: Sequence[Task]) -> Task:
        wave = self._waves[0]
        if mine := [task for task in loaded if task in wave]:
            return mine[-1]
        running = Counter(e.start.task for flying in self._flying.values() for e in flying.values())
        return min(wave, key=lambda task: (running[task], -len(wave[task])))

    def _pop(self, task: Task) -> Episode:
        wave = self._waves[0]
        episode = wave[task].popleft()
        if not wave[task]:
            del wave[task]
        if not wave:
            self._waves.popleft()
        return episode
