"""Decides which episode runs where next, and whether one that goes wrong runs again."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from unpatch.episode import Episode, Outcome
from unpatch.sim.tasks import Task

SCENES_KEPT = 2  # where memory allows, so that a simulator need not drain at a change of task
ATTEMPTS = 4


class Crash(NamedTuple):
    """An infrastructure error. It says nothing about the policy, and is never scored."""

    key: str
    message: str


class Schedule:
    """Hands out episodes block by block, keeping each worker on the scenes it has loaded."""

    def __init__(self) -> None:
        self.workers, self.remaining = 1, 0
        self.one_at_a_time = False  # for a server whose connections share one state
        self._blocks: deque[dict[Task, deque[list[Episode]]]] = deque()
        self._running: dict[Hashable, dict[str, Episode]] = {}
        self._suspects: deque[Episode] = deque()
        self._crashes: Counter[str] = Counter()
        self._faults: dict[str, list[tuple[str, int]]] = {}

    def add(self, block: Sequence[Episode]) -> None:
        """Queues a block of episodes behind the earlier blocks."""
        self._blocks.append(_by_task(block))
        self.remaining += len(block)

    @property
    def has_waiting(self) -> bool:
        """Whether there is an episode that a worker could take now."""
        return bool(self._blocks or self._suspects) and not self._server_is_busy

    @property
    def _server_is_busy(self) -> bool:
        return self.one_at_a_time and any(self._running.values())

    def running(self, worker: Hashable) -> list[str]:
        """Returns the keys of the episodes that a worker has taken and not settled."""
        return list(self._running.get(worker, ()))

    def take(
        self,
        worker: Hashable,
        loaded: Sequence[Task],
        capacity: int,
        most_scenes: int = SCENES_KEPT,
    ) -> list[Episode]:
        """Hands a worker new episodes, until it has `capacity` trunks.

        `loaded` lists the tasks whose scenes it has loaded, with the most recently used last.
        """
        if self._server_is_busy:
            return []
        running = self._running.setdefault(worker, {})
        if self._suspects or any(self._is_suspect(key) for key in running):
            # An episode that has crashed twice runs alone, so that it takes no others with it.
            taken = [] if running else [self._suspects.popleft()]
        else:
            fair_share = 1 if self.one_at_a_time else math.ceil(self.remaining / self.workers)
            taken, loaded = [], list(loaded)
            trunks = {episode.trunk: episode for episode in running.values()}
            while (
                self._blocks and len(trunks) < capacity and len(running) + len(taken) < fair_share
            ):
                task = self._next_task(loaded)
                scenes = {task, *(episode.start.task for episode in trunks.values())}
                # A stock environment holds one episode.
                is_full = any(episode.loop.simulator == "stock" for episode in trunks.values())
                if len(scenes) > most_scenes or is_full:
                    break
                taken += self._pop(task, fair_share)
                trunks[taken[-1].trunk] = taken[-1]
                loaded.append(task)
        running.update({episode.key: episode for episode in taken})
        return taken

    def settle(self, worker: Hashable, result: Outcome | Crash) -> Outcome | Crash | None:
        """Returns a result if it is final. Otherwise queues its episode again."""
        episode = self._running[worker].pop(result.key)
        if isinstance(result, Crash):
            self._crashes[result.key] += 1
            is_final = self._crashes[result.key] >= ATTEMPTS
        else:
            is_final = not result.reason or self._repeats(result)
        if not is_final:
            self._queue_again([episode])
            return None
        del self._crashes[result.key]
        self._faults.pop(result.key, None)
        self.remaining -= 1
        return result

    def release(self, worker: Hashable) -> None:
        """Queues a worker's episodes again without blaming them, as when its node has left."""
        self._queue_again(list(self._running.pop(worker, {}).values()))

    def _repeats(self, outcome: Outcome) -> bool:
        """Records a NaN or diverged physics, and returns whether it counts as a failure.

        It counts if it has come at the same step before, or in every attempt.
        """
        fault, earlier = (outcome.reason, len(outcome.actions)), self._faults.get(outcome.key, [])
        self._faults[outcome.key] = [*earlier, fault]
        return fault in earlier or len(earlier) + 1 >= ATTEMPTS

    def _queue_again(self, episodes: list[Episode]) -> None:
        self._suspects += (episode for episode in episodes if self._is_suspect(episode.key))
        if block := _by_task(e for e in episodes if not self._is_suspect(e.key)):
            self._blocks.appendleft(block)

    def _is_suspect(self, key: str) -> bool:
        return self._crashes[key] >= 2

    def _next_task(self, loaded: Sequence[Task]) -> Task:
        """Prefers a task whose scene is loaded, and then one that few workers are running."""
        block = self._blocks[0]
        if ready := [task for task in loaded if task in block]:
            return ready[-1]
        running = Counter(
            e.start.task for running in self._running.values() for e in running.values()
        )
        return min(block, key=lambda task: (running[task], -len(block[task])))

    def _pop(self, task: Task, most: int) -> list[Episode]:
        """Takes the episodes of a task's next trunk, which is split only to keep workers busy."""
        block = self._blocks[0]
        episodes = block[task].popleft()
        if episodes[most:]:
            block[task].appendleft(episodes[most:])
        if not block[task]:
            del block[task]
        if not block:
            self._blocks.popleft()
        return episodes[:most]


def _by_task(episodes: Iterable[Episode]) -> dict[Task, deque[list[Episode]]]:
    """Each task's episodes, with those of one trunk together."""
    by_trunk, by_task = defaultdict(list), defaultdict[Task, deque](deque)
    for episode in episodes:
        by_trunk[episode.trunk].append(episode)
    for same in by_trunk.values():
        by_task[same[0].start.task].append(same)
    return dict(by_task)
