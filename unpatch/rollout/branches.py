"""Runs the arms of one start as one episode, for as long as their actions are the same.

A *branch* is some episodes that have so far done just the same, and so share one world. Its frames
are drawn once and its physics is stepped once. Where the actions first differ, it forks. The policy
is asked once for each patch that shows, and again for a defense that then changes anything.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from unpatch.episode import Call, Episode, Outcome, Reply, Rider
from unpatch.rollout.loop import Progress, execute, rollout, settled_world
from unpatch.sim.simulators import Simulator


class Branch(NamedTuple):
    episodes: Sequence[Episode]
    # It yields calls and is sent replies. It returns its outcomes, or the branches it forks into.
    steps: Generator[Call, Reply, Sequence[Outcome | Branch]]


def trunk(episodes: Sequence[Episode], simulator: Callable[[], Simulator]) -> Branch:
    """The branch in which episodes with the same `trunk` begin. Their scene is loaded late."""

    def steps() -> Generator[Call, Reply, Sequence[Outcome | Branch]]:
        loaded = simulator()
        if len(episodes) == 1:
            return [(yield from rollout(episodes[0], loaded))]
        world = settled_world(loaded, episodes[0].start)
        return (yield from _run([Progress(e) for e in episodes], loaded, world, np.empty((0, 7))))

    return Branch(episodes, steps())


def _run(
    arms: list[Progress], simulator: Simulator, world: Any, actions: np.ndarray
) -> Generator[Call, Reply, Sequence[Outcome | Branch]]:
    """Executes the actions that the arms have agreed on, and goes on until they end or disagree."""
    while not execute(actions, world, arms):
        frames, answers = simulator.frames(world), []
        for alike in _grouped(arms, lambda arm: arm.exposure and arm.exposure.picture):
            answers += yield from _answered(alike, frames, world)
        forks = _grouped(answers, lambda answer: answer[1].tobytes())
        if len(forks) > 1:
            worlds = [world, *(world.fork() for _ in forks[1:])]
            return [_branch(fork, simulator, w) for fork, w in zip(forks, worlds, strict=True)]
        actions = answers[0][1]
    return [arm.outcome for arm in arms]


def _branch(answers: list[tuple[Progress, np.ndarray]], simulator: Simulator, world: Any) -> Branch:
    arms = [arm for arm, _ in answers]
    return Branch([arm.episode for arm in arms], _run(arms, simulator, world, answers[0][1]))


def _answered(
    arms: list[Progress], frames: np.ndarray, world: Any
) -> Generator[Call, Reply, list[tuple[Progress, np.ndarray]]]:
    """Asks the policy for arms that show it the same picture, and returns each arm's actions."""
    # Arms that got one reply hold the very same memory, so they can share their next call too.
    waiting = _grouped(arms, lambda arm: (arm.episode.defense, id(arm.memory)))
    answers = []
    while waiting:
        # A call has room for one memory of each defense.
        by_defense = _grouped(waiting, lambda same: same[0].episode.defense)
        asked, waiting = [g[0] for g in by_defense], [same for g in by_defense for same in g[1:]]
        call = replace(
            asked[0][0].call(frames, world),
            riders=tuple(Rider(same[0].episode.defense, same[0].memory) for same in asked[1:]),
            wants_activations=any(arm.episode.records == "activations" for arm in arms),
        )
        reply = yield call
        for same, its_reply in zip(asked, (reply, *reply.riders), strict=True):
            if its_reply is None:
                waiting.append(same)
            else:
                answers += [(arm, arm.record(call, its_reply, world)) for arm in same]
    return answers


def _grouped[T](items: Sequence[T], key: Callable[[T], Any]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
