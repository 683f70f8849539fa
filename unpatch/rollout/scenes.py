"""Keeps a few simulator scenes loaded, since loading one takes longer than most episodes.

MuJoCo is imported late, because the driver imports this module and its shell may not suit MuJoCo.
"""

import gc
from collections.abc import Iterable
from typing import Any

from unpatch.episode import Episode
from unpatch.sim.tasks import Task
from unpatch.sim.view import View

type SceneKey = tuple[str, Task, View]


class SceneCache:
    """Holds up to `capacity` scenes, and closes the least recently used one to make room."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._simulators: dict[SceneKey, Any] = {}  # the least recently used comes first

    @property
    def tasks(self) -> list[Task]:
        """The tasks whose scenes are loaded, with the most recently used last."""
        return [task for _, task, _ in self._simulators]

    def simulator(self, episode: Episode, running: Iterable[Episode]) -> Any:
        """Returns the simulator of an episode's scene. Those of the `running` ones stay loaded."""
        from unpatch.sim.compiler import release_freed_memory
        from unpatch.sim.simulators import SIMULATORS

        key = kind, task, view = _scene_key(episode)
        if key not in self._simulators:
            self._make_room(running)
            self._simulators[key] = SIMULATORS[kind](task, view)
            release_freed_memory()  # or the gaps that old scenes leave would pile up
        simulator = self._simulators[key] = self._simulators.pop(key)
        return simulator

    def close(self) -> None:
        """Closes every scene."""
        self._close(list(self._simulators))

    def _make_room(self, running: Iterable[Episode]) -> None:
        in_use = set(map(_scene_key, running))
        idle = [key for key in self._simulators if key not in in_use]
        self._close(idle[: max(0, len(self._simulators) + 1 - self.capacity)])

    def _close(self, keys: list[SceneKey]) -> None:
        for key in keys:
            self._simulators.pop(key).close()
        if keys:
            gc.collect()  # a scene is full of reference cycles, and holds hundreds of megabytes


def _scene_key(episode: Episode) -> SceneKey:
    return episode.loop.simulator, episode.start.task, episode.loop.view
