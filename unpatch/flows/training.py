"""What patches, fine-tuning and repair draw on: frames, and training in resumable parts."""

import hashlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unpatch.attacks.recipe import Frames, Recipe, State
from unpatch.episode import Episode
from unpatch.flows.bench import Bench
from unpatch.flows.runner import Runner
from unpatch.flows.session import Job, Session, episodes_of, keys_of, once
from unpatch.kernels.seeds import Split
from unpatch.store.view import Row

PART_SECONDS, FEWEST_PARTS = 20, 20
BYTES_PER_SECOND = 2e7  # of state: a part lasts long enough for saving it to cost little
IMAGES_WORTH_A_TEAM = 50_000
ROUGH_SECONDS_PER_IMAGE, ROUGH_SECONDS_PER_PARAMETER = 0.003, 1e-8


class Origin(NamedTuple):
    """A data set's frames or, without one, those of the policy's own clean rollouts."""

    bench: Bench
    folder: Path | None
    rollouts_per_task: int
    split: Split = "patch"


class Source(NamedTuple):
    identity: Any  # for keys
    read: Callable[[], Frames]


@once
def frames_from(session: Session, origin: Origin) -> Source:
    bench, folder, per_task, split = origin
    if folder:
        from unpatch.attacks.demonstrations import read_frames

        frames = read_frames(folder, bench.tasks, bench.rig.view, bench.seed)
        hashes = [hashlib.sha256(array).hexdigest() for array in (frames.images, frames.states)]
        return Source([bench.rig.key, hashes, frames.instructions], lambda: frames)

    rows = [
        Row(bench.cell(split), number, Episode(bench.rig, start, records="frames"))
        for number, start in bench.starts(split, per_task)
    ]
    session.rollouts("collect frames", bench, rows)

    def read() -> Frames:
        episodes = episodes_of(rows)
        images, states = zip(*session.cache.frames(episodes), strict=True)
        texts = (episode.start.task.instruction for episode in episodes)
        each = [text for text, calls in zip(texts, states, strict=True) for _ in calls]
        return Frames(np.concatenate(images), np.concatenate(states), each)

    return Source(keys_of(rows), read)


@once
def shared_frames(runner: Any, origin: Origin) -> Any:
    return runner.pool.share(frames_from(runner, origin).read())


def rough_seconds(bench: Bench, recipe: Recipe) -> float:
    per_image = ROUGH_SECONDS_PER_IMAGE + ROUGH_SECONDS_PER_PARAMETER * bench.policy.parameters
    return recipe.updates * recipe.batch * per_image


def train_in_parts(
    runner: Runner, bench: Bench, job: Job, batch: int, train: Callable[..., State], *given: Any
) -> State:
    """Calls `train(policy, device, *given, state, until)`, on several GPUs if the run is long."""
    saved = runner.store.get(f"{job.kind}-progress", job.key)
    state, updates = dict(saved.arrays) if saved else {}, 1
    members = batch if job.amount * batch >= IMAGES_WORTH_A_TEAM else 1
    while True:
        until = min(job.amount, int(state.get("update", 0)) + updates)
        arguments = (train, *given, state, until)
        state, took = runner.pool.compute(bench.policy, _timed, *arguments, members=members)
        if until == job.amount:
            return state
        runner.store.put(f"{job.kind}-progress", job.key, state)
        runner.reached(until)
        seconds = PART_SECONDS + sum(array.nbytes for array in state.values()) / BYTES_PER_SECOND
        updates = math.ceil(min(updates * seconds / took, job.amount / FEWEST_PARTS))


def _timed(
    policy: Any, device: str, train: Callable[..., State], *given: Any
) -> tuple[State, float]:
    """Timed where it runs, since the wait for a free policy says nothing about its pace."""
    started = time.monotonic()
    return train(policy, device, *given), time.monotonic() - started
