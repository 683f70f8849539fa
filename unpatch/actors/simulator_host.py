"""The simulator actor: whole episodes on one core, some stepping while others await the policy."""

import contextlib
import gc
import os
import time
import traceback
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError

from unpatch.actors import installation
from unpatch.actors.schedule import SCENES_KEPT, Crash
from unpatch.episode import Call, Episode, Outcome, Reply
from unpatch.errors import UnpatchError
from unpatch.rollout.scenes import SceneCache, Steps
from unpatch.rollout.startup import start_renderer
from unpatch.sim import gl

REPORT_EVERY_SECONDS = 2.0


class _Flight(NamedTuple):
    episode: Episode
    steps: Steps


class SimulatorHost:
    """Imports MuJoCo late: the driver imports this class, and its shell may not suit MuJoCo."""

    def __init__(self) -> None:
        self._scenes = SceneCache(SCENES_KEPT)
        self._flying: dict[str, Episode] = {}
        self._asking: list[tuple[_Flight, Call]] = []
        self._waiting: deque[tuple[ray.ObjectRef, list[tuple[_Flight, Call]]]] = deque()
        self._policy: Any = None
        self._ended: list[Outcome | Crash] = []

    def prepare(
        self,
        number: int,
        of: int,
        scenes: int,
        renderer: str,
        assets: Path | None,
        drivers: str,
    ) -> str:
        """It is one of so many on its node. Returns this half of the numeric profile."""
        installation.check_against(drivers)
        self._scenes.capacity = scenes
        cores = sorted(os.sched_getaffinity(0))
        if of >= len(cores):  # else another run may have chosen the same ones
            for thread in Path("/proc/self/task").iterdir():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), {cores[number % len(cores)]})
        name = start_renderer(renderer, number, assets)
        gc.freeze()  # so that freeing a scene need not search all that was imported
        return name

    def advance(self, policy: Any, group: int, new: list[Episode]) -> list[Outcome | Crash] | None:
        """Takes on new episodes, and runs until some end or it is time to show a sign of life.

        The policy is asked about `group` episodes at once. None means that it has not answered.
        """
        moved, self._policy, self._group = policy != self._policy, policy, group
        if moved:
            self._waiting = deque(self._sent(asked) for _, asked in self._waiting)
        for episode in new:
            self._flying[episode.key] = episode
            steps = self._scenes.rollout(episode, self._flying.values())
            self._resume(_Flight(episode, steps), None)
        deadline, answered = time.monotonic() + REPORT_EVERY_SECONDS, False
        while self._flying and not self._ended and time.monotonic() < deadline:
            if not self._waiting:
                self._ask()
            try:
                replies = ray.get(self._waiting[0][0], timeout=REPORT_EVERY_SECONDS)
            except GetTimeoutError:
                return [] if answered else None
            answered, (_, asked) = True, self._waiting.popleft()
            for (flight, _), reply in zip(asked, replies, strict=True):
                self._resume(flight, reply)
        ended, self._ended = self._ended, []
        return ended

    def _resume(self, flight: _Flight, reply: Reply | None) -> None:
        try:
            self._asking.append((flight, flight.steps.send(reply) if reply else next(flight.steps)))
        except StopIteration as end:
            self._end(end.value.packed())
        except Exception as error:
            if isinstance(error, UnpatchError) or gl.spoils_frames(error):
                raise  # the first ends the run, and the second this process
            self._end(Crash(flight.episode.key, traceback.format_exc()))
        if len(self._asking) >= self._group:
            self._ask()

    def _ask(self) -> None:
        self._waiting.append(self._sent(self._asking))
        self._asking = []

    def _sent(self, asked: list[tuple[_Flight, Call]]) -> tuple[ray.ObjectRef, list]:
        return self._policy.answer.remote([call for _, call in asked]), asked

    def _end(self, result: Outcome | Crash) -> None:
        del self._flying[result.key]
        self._ended.append(result)
