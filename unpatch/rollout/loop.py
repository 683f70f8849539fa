"""The evaluation loop."""

from collections.abc import Generator
from typing import Any

import mujoco
import numpy as np

from unpatch.episode import Call, Episode, Outcome, Reply
from unpatch.sim.simulators import Simulator
from unpatch.sim.tasks import SETTLING_ACTION, SETTLING_STEPS

Rollout = Generator[Call, Reply, Outcome]


def rollout(episode: Episode, simulator: Simulator) -> Rollout:
    """Yields each question to the policy and is sent the answer, so episodes can interleave."""
    loop, start, exposure = episode.loop, episode.start, episode.exposure
    world: Any = simulator.reset(start.layout_seed, start.init_state)
    for _ in range(SETTLING_STEPS):
        world.step(SETTLING_ACTION)

    outcome, memory = Outcome(episode.key, mujoco=mujoco.__version__), None
    # A policy that answers with fewer actions than `replan_every` is asked again sooner.
    while (step := len(outcome.actions)) < loop.step_limit:
        call = Call(
            frames=simulator.frames(world),
            state=world.proprio.astype(np.float32),
            instruction=start.task.instruction,
            noise_seed=start.seed_for("noise", step),
            exposure=exposure if exposure and exposure.shows_at(step) else None,
            defense=episode.defense,
            memory=memory,
            wants_activations=episode.records == "activations",
            turn=(episode.key, len(outcome.call_steps)),
        )
        reply = yield call
        memory = reply.memory
        outcome.call_steps.append(step)
        outcome.sim_states.append(world.snapshot)
        outcome.proprio.append(call.state)
        outcome.patched.append(call.exposure is not None)
        outcome.scores.append(reply.score)
        outcome.gates.append(reply.gate)
        outcome.unjudged.append(reply.unjudged)
        if reply.activations is not None:
            outcome.activations.append(reply.activations)
        if episode.records == "frames":
            outcome.frames.append(call.frames)

        for action in reply.actions[: min(loop.replan_every, loop.step_limit - step)]:
            if not np.isfinite(action).all():
                outcome.reason = "non-finite action"
                return outcome
            outcome.actions.append(action)
            success = world.step(action)
            if world.diverged:
                outcome.reason = "physics diverged"
                return outcome
            if success:
                outcome.success = True
                return outcome
    return outcome
