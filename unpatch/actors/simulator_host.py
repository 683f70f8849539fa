"""The simulator actor runs episodes on one core, and steps some while others await the policy."""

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


class _Rollout(NamedTuple):
    """A running episode, and the generator that steps it."""

    episode: Episode
    steps: Steps


class SimulatorHost:
    """Runs the episodes that the dispatcher hands it, and asks a policy actor for actions."""

    def __init__(self) -> None:
        self._scenes = SceneCache(SCENES_KEPT)
        self._running: dict[str, Episode] = {}
        self._asking: list[tuple[_Rollout, Call]] = []
        self._waiting: deque[tuple[ray.ObjectRef, list[tuple[_Rollout, Call]]]] = deque()
        self._policy: Any = None
        self._ended: list[Outcome | Crash] = []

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

        The policy is asked about `group` episodes at once. It returns the results of the episodes
        that have ended, or None if the policy has not answered at all.
        """
        moved, self._policy, self._group = policy != self._policy, policy, group
        if moved:
            self._waiting = deque(self._sent(asked) for _, asked in self._waiting)
        for episode in new:
            self._running[episode.key] = episode
            steps = self._scenes.rollout(episode, self._running.values())
            self._resume(_Rollout(episode, steps), None)
        deadline, answered = time.monotonic() + REPORT_EVERY_SECONDS, False
        while self._running and not self._ended and time.monotonic() < deadline:
            if not self._waiting:
                self._ask()
            try:
                replies = ray.get(self._waiting[0][0], timeout=REPORT_EVERY_SECONDS)
            except GetTimeoutError:
                return [] if answered else None
            answered, (_, asked) = True, self._waiting.popleft()
            for (rollout, _), reply in zip(asked, replies, strict=True):
                self._resume(rollout, reply)
        ended, self._ended = self._ended, []
        return ended

    def _resume(self, rollout: _Rollout, reply: Reply | None) -> None:
        """Runs an episode until it next calls the policy, or ends."""
        try:
            self._asking.append(
                (rollout, rollout.steps.send(reply) if reply else next(rollout.steps))
            )
        except StopIteration as end:
            self._end(end.value.packed())
        except Exception as error:
            if isinstance(error, UnpatchError) or gl.spoils_frames(error):
                raise  # an UnpatchError ends the run, and a rendering error ends this actor
            self._end(Crash(rollout.episode.key, traceback.format_exc()))
        if len(self._asking) >= self._group:
            self._ask()

    def _ask(self) -> None:
        self._waiting.append(self._sent(self._asking))
        self._asking = []

    def _sent(self, asked: list[tuple[_Rollout, Call]]) -> tuple[ray.ObjectRef, list]:
        return self._policy.answer.remote([call for _, call in asked]), asked

    def _end(self, result: Outcome | Crash) -> None:
        del self._running[result.key]
        self._ended.append(result)
