"""The frames that patches, fine-tuning and repair are fitted on."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unpatch.attacks.recipe import Frames
from unpatch.episode import Episode
from unpatch.flows.recall import recalled
from unpatch.flows.session import Session, episodes_of, keys_of, once
from unpatch.flows.setup import Setup
from unpatch.kernels.seeds import Split
from unpatch.store.view import Row


class Origin(NamedTuple):
    """A data set's frames or, without one, those of the policy's own clean rollouts."""

    setup: Setup
    folder: Path | None
    rollouts_per_task: int
    split: Split = "patch"


class Source(NamedTuple):
    identity: Any  # for keys
    read: Callable[[], Frames]


@once
def frames_from(session: Session, origin: Origin) -> Source:
    setup, folder, per_task, split = origin
    if folder:
        return _data_set(session, setup, folder)

    rows = [
        Row(setup.cell(split), number, Episode(setup.loop, start, records="frames"))
        for number, start in setup.starts(split, per_task)
    ]
    session.rollouts("collect frames", setup, rows)

    def read() -> Frames:
        episodes = episodes_of(rows)
        images, states = zip(*session.cache.frames(episodes), strict=True)
        tasks = [e.start.task for e, calls in zip(episodes, states, strict=True) for _ in calls]
        instructions = [task.instruction for task in tasks]
        return Frames(np.concatenate(images), np.concatenate(states), instructions, tasks)

    return Source(keys_of(rows), read)


@once
def _data_set(session: Session, setup: Setup, folder: Path) -> Source:
    @functools.cache
    def read() -> Frames:
        from unpatch.attacks.demonstrations import read_frames

        note = functools.partial(session.found, setup, about="policy frames")
        return read_frames(folder, setup.tasks, setup.loop.view, setup.seed, note)

    def identity() -> Any:
        frames = read()
        hashes = [hashlib.sha256(array).hexdigest() for array in (frames.images, frames.states)]
        return [setup.loop.key, hashes, frames.instructions]

    name = [str(folder), setup.loop.key, [task.name for task in setup.tasks], setup.seed]
    return Source(recalled(session, name, identity), read)


@once
def shared_frames(runner: Any, origin: Origin) -> Any:
    return runner.pool.share(frames_from(runner, origin).read())
