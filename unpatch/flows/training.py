"""Trains patches and encoders in parts, so that a resumed run loses little."""

import math
import time
from collections.abc import Callable
from typing import Any

from unpatch.actors import gpus
from unpatch.actors.training import Training
from unpatch.attacks.recipe import Recipe, State
from unpatch.flows.runner import Runner
from unpatch.flows.session import Job
from unpatch.flows.setup import Setup

PART_SECONDS, FEWEST_PARTS = 20, 20
BYTES_PER_SECOND = 2e7  # of state: a part lasts long enough for saving it to cost little
IMAGES_WORTH_A_TEAM = 50_000
ROUGH_SECONDS_PER_IMAGE, ROUGH_SECONDS_PER_PARAMETER = 0.003, 1e-8


def rough_seconds(setup: Setup, recipe: Recipe) -> float:
    per_image = ROUGH_SECONDS_PER_IMAGE + ROUGH_SECONDS_PER_PARAMETER * setup.policy.parameters
    return recipe.updates * recipe.batch * per_image


def train_in_parts(
    runner: Runner, setup: Setup, job: Job, batch: int, train: Callable[..., State], *given: Any
) -> State:
    """Calls `train(policy, device, *given, state, until)`, on several GPUs if the run is long."""
    saved = runner.store.get(f"{job.kind}-progress", job.key)
    training, updates = Training(dict(saved.arrays) if saved else {}), 1
    members = batch if job.amount * batch >= IMAGES_WORTH_A_TEAM else 1
    while True:
        until = min(job.amount, int(training.state.get("update", 0)) + updates)
        arguments = (job.stage, batch, until, train, *given)
        took = runner.pool.train(setup.policy, training, _part, *arguments, members=members)
        if until == job.amount:
            runner.pool.finish(training)
            return training.state
        runner.store.put(f"{job.kind}-progress", job.key, training.state)
        runner.reached(until)
        size = sum(array.nbytes for array in training.state.values())
        seconds = PART_SECONDS + size / BYTES_PER_SECOND
        updates = math.ceil(min(updates * seconds / took, job.amount / FEWEST_PARTS))


def _part(
    policy: Any,
    device: str,
    state: State,
    stage: str,
    batch: int,
    until: int,
    train: Callable[..., State],
    *given: Any,
) -> tuple[State, float]:
    """Timed where it runs, since the wait for a free policy says nothing about its pace."""
    started = time.monotonic()
    remedy = (
        f"Lower its `batch`, which is {batch}, or set `policy.precision: bfloat16`. "
        "docs/vlas.md says what each job needs."
    )
    with gpus.explaining_memory(f"in the stage '{stage}'", remedy):
        return train(policy, device, *given, state, until), time.monotonic() - started
