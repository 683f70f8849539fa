"""The evaluation loop for one episode. It is the reference for episodes that share their work."""

from collections.abc import Generator, Sequence
from typing import Any

import mujoco
import numpy as np

from unpatch.episode import Call, Episode, Exposure, Outcome, Reply, Start
from unpatch.sim.simulators import Simulator
from unpatch.sim.tasks import SETTLING_ACTION, SETTLING_STEPS


def rollout(episode: Episode, simulator: Simulator) -> Generator[Call, Reply, Outcome]:
    """Yields each question to the policy and is sent the answer, so episodes can interleave."""
    world, progress = settled_world(simulator, episode.start), Progress(episode)
    while True:
        call = progress.call(simulator.frames(world), world)
        actions = progress.record(call, (yield call), world)
        if execute(actions, world, [progress]):
            return progress.outcome


def settled_world(simulator: Simulator, start: Start) -> Any:
    world = simulator.reset(start.layout_seed, start.init_state)
    for _ in range(SETTLING_STEPS):
        world.step(SETTLING_ACTION)
    return world


class Progress:
    """An episode so far: what has happened in it, and what its defense remembers."""

    def __init__(self, episode: Episode) -> None:
        self.episode, self.memory = episode, None
        self.outcome = Outcome(episode.key, mujoco=mujoco.__version__)

    @property
    def step(self) -> int:
        return len(self.outcome.actions)

    @property
    def exposure(self) -> Exposure | None:
        """The episode's exposure, if its patch shows at this step."""
        exposure = self.episode.exposure
        return exposure if exposure and exposure.shows_at(self.step) else None

    def call(self, frames: np.ndarray, world: Any) -> Call:
        episode, start = self.episode, self.episode.start
        return Call(
            frames=frames,
            state=world.proprio.astype(np.float32),
            instruction=start.task.instruction,
            noise_seed=start.seed_for("noise", self.step),
            exposure=self.exposure,
            defense=episode.defense,
            memory=self.memory,
            wants_activations=episode.records == "activations",
            turn=(episode.key, len(self.outcome.call_steps)),
        )

    def record(self, call: Call, reply: Reply, world: Any) -> np.ndarray:
        """Writes a call and its answer down, and returns the actions that are to be executed.

        A policy that answers with fewer actions than `replan_every` is simply asked again sooner.
        """
        outcome, loop, self.memory = self.outcome, self.episode.loop, reply.memory
        outcome.call_steps.append(self.step)
        outcome.sim_states.append(world.snapshot)
        outcome.proprio.append(call.state)
        outcome.patched.append(call.exposure is not None)
        outcome.scores.append(reply.score)
        outcome.gates.append(reply.gate)
        outcome.unjudged.append(reply.unjudged)
        if self.episode.records == "activations" and reply.activations is not None:
            outcome.activations.append(reply.activations)
        if self.episode.records == "frames":
            outcome.frames.append(call.frames)
        return reply.actions[: min(loop.replan_every, loop.step_limit - self.step)]


def execute(actions: np.ndarray, world: Any, episodes: Sequence[Progress]) -> bool:
    """Steps the world that these episodes are in, and returns whether they have ended."""
    success, reason = False, ""
    for action in actions:
        if not np.isfinite(action).all():
            reason = "non-finite action"
            break
        for progress in episodes:
            progress.outcome.actions.append(action)
        success = world.step(action)
        if world.diverged:
            success, reason = False, "physics diverged"
        if success or reason:
            break
    for progress in episodes:
        progress.outcome.success, progress.outcome.reason = success, reason
    return bool(success or reason) or episodes[0].step >= episodes[0].episode.loop.step_limit
