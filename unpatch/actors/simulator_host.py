"""The simulator actor runs episodes on one core, and steps some while others await the policy."""

import contextlib
import gc
import os
import time
import traceback
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError

from unpatch.actors import installation
from unpatch.actors.schedule import SCENES_KEPT, Crash
from unpatch.episode import Call, Episode, Outcome
from unpatch.errors import UnpatchError
from unpatch.rollout.scenes import SceneCache
from unpatch.rollout.startup import start_renderer
from unpatch.rollout.worker import Worker
from unpatch.sim import gl

REPORT_EVERY_SECONDS = 2.0


class SimulatorHost:
    """Runs the episodes that the dispatcher hands it, and asks a policy actor for actions."""

    def __init__(self) -> None:
        self._scenes = SceneCache(SCENES_KEPT)
        self._worker = Worker(self._scenes, _crashes)
        self._waiting: deque[tuple[ray.ObjectRef, list[tuple[Any, Call]]]] = deque()
        self._policy: Any = None

    def prepare(
        self,
        number: int,
        node_cores: int,
        scenes: int,
        renderer: str,
        assets: Path | None,
        driver_fingerprint: str,
    ) -> str:
        """Pins this actor to a core and starts its renderer, whose name it returns.

        It is simulator `number` on a node that offers `node_cores` cores, and may keep `scenes`
        scenes loaded.
        """
        installation.check_against(driver_fingerprint)
        self._scenes.capacity = scenes
        cores = sorted(os.sched_getaffinity(0))
        if node_cores >= len(cores):  # otherwise another run might pick the same core
            for thread in Path("/proc/self/task").iterdir():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), {cores[number % len(cores)]})
        name = start_renderer(renderer, number, assets)
        gc.freeze()  # so that freeing a scene need not search all that was imported
        return name

    def advance(self, policy: Any, group: int, new: list[Episode]) -> list[Outcome | Crash] | None:
        """Takes on new episodes, and runs until some end or it is time to show a sign of life.

        The policy is asked `group` calls at once. It returns the results of the episodes
        that have ended, or None if the policy has not answered at all.
        """
        moved, self._policy, worker = policy != self._policy, policy, self._worker
        if moved:
            self._waiting = deque(self._sent(asked) for _, asked in self._waiting)
        worker.add(new)
        deadline, answered = time.monotonic() + REPORT_EVERY_SECONDS, False
        while True:
            # One group is stepped while the policy answers the other.
            while worker.start_one(2 * group):
                self._ask(group)
            if not worker.running or worker.finished or time.monotonic() > deadline:
                break
            self._ask(group if self._waiting else 1)
            try:
                replies = ray.get(self._waiting[0][0], timeout=REPORT_EVERY_SECONDS)
            except GetTimeoutError:
                return [] if answered else None
            answered, (_, asked) = True, self._waiting.popleft()
            for (branch, _), reply in zip(asked, replies, strict=True):
                worker.resume(branch, reply)
                self._ask(group)
        finished, worker.finished = worker.finished, []
        return finished

    def _ask(self, fewest: int) -> None:
        """Sends the calls that have gathered to the policy, if there are enough of them."""
        if len(self._worker.calls) >= fewest:
            self._waiting.append(self._sent(self._worker.calls))
            self._worker.calls = []

    def _sent(self, asked: list[tuple[Any, Call]]) -> tuple[ray.ObjectRef, list]:
        return self._policy.answer.remote([call for _, call in asked]), asked


def _crashes(error: Exception, episodes: Sequence[Episode]) -> list[Crash]:
    if isinstance(error, UnpatchError) or gl.spoils_frames(error):
        raise error  # an UnpatchError ends the run, and a rendering error ends this actor
    message = "".join(traceback.format_exception(error))
    return [Crash(episode.key, message) for episode in episodes]
