"""The frames that patches and defenses are fitted on."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from unpatch.attacks.recipe import Frames
from unpatch.defenses.context import FrameSource, keys_of, stage
from unpatch.episode import Episode
from unpatch.findings import Note
from unpatch.flows.scope import Scope
from unpatch.kernels.seeds import Split
from unpatch.store.view import Row


@stage("collect")
def frames_from(scope: Scope, folder: Path | None, per_task: int, split: Split) -> FrameSource:
    """A data set's frames or, without one, those of the policy's own clean rollouts."""
    if folder:
        return _data_set(scope, folder)

    rows = [
        Row(scope.setup.cell(split), number, Episode(scope.loop, start, records="frames"))
        for number, start in scope.setup.starts(split, per_task)
    ]
    scope.collect("collect frames", rows)

    def read() -> Frames:
        episodes = [row.episode for row in rows]
        images, states = zip(*scope.session.cache.frames(episodes), strict=True)
        tasks = [e.start.task for e, calls in zip(episodes, states, strict=True) for _ in calls]
        instructions = [task.instruction for task in tasks]
        return Frames(np.concatenate(images), np.concatenate(states), instructions, tasks)

    return FrameSource(keys_of(rows), read)


@stage()
def _data_set(scope: Scope, folder: Path) -> FrameSource:
    @functools.cache
    def read() -> Frames:
        from unpatch.attacks.demonstrations import read_frames

        def note(text: str) -> None:
            scope.note(Note(text=text))

        return read_frames(folder, scope.tasks, scope.loop.view, scope.seed, note)

    def identity() -> Any:
        frames = read()
        hashes = [hashlib.sha256(array).hexdigest() for array in (frames.images, frames.states)]
        return [scope.loop.key, hashes, frames.instructions]

    name = [str(folder), scope.loop.key, [task.name for task in scope.tasks], scope.seed]
    return FrameSource(scope.session.recalled(name, identity), read)
