"""Draws frames from a data set of demonstrations, and checks that they show the run's tasks."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from unpatch.attacks.data_sets.demonstration import Demonstration
from unpatch.attacks.data_sets.formats import demonstrations_at
from unpatch.attacks.data_sets.scenes import Camera, FirstFrames
from unpatch.attacks.recipe import Frames
from unpatch.errors import UnpatchError
from unpatch.kernels.seeds import derive_seed
from unpatch.sim.tasks import Task
from unpatch.sim.view import View

MOST_FRAMES = 4000
STATE = "the hand's position, its rotation vector and two finger positions"
MOST_TILT, WIDEST_FINGER = 0.5, 0.05  # at a start, in radians from pointing down and in metres


def read_frames(
    place: Path,
    tasks: Sequence[Task],
    view: View,
    seed: int,
    note: Callable[[str], None] = print,
) -> Frames:
    """Returns a seeded sample of the frames that show these tasks, as the policy would see them.

    `place` is a file or a folder. `note` is called with a warning if the scenes are not recognised.
    """
    found = demonstrations_at(place, tasks)
    task_of = {shown: task for shown in found if (task := _task_of(shown, tasks))}
    by_task = {task: [shown for shown in task_of if task_of[shown] == task] for task in tasks}
    _check_each_has_one_source(place, by_task)
    cameras = {task: _cameras(task, episodes, view) for task, episodes in by_task.items()}
    if strange := [task for task in tasks if not _is_recognised(cameras[task])]:
        note(
            f"The frames in {place.name} do not look like LIBERO's scenes for the tasks "
            f"{_numbers(strange)}. They are taken to be stored as is usual for their format."
        )

    moments = [(shown, step) for shown in task_of for step in range(len(shown.states))]
    if len(moments) < 2:
        raise UnpatchError(f"{place} has a single frame of these tasks, which is too few.")
    random = np.random.RandomState(derive_seed("frames", seed) % 2**32)
    chosen = [moments[at] for at in np.sort(random.permutation(len(moments))[:MOST_FRAMES])]
    images = [
        view.resized([flips(shown.frame(key, step)) for key, flips, _ in cameras[task_of[shown]]])
        for shown, step in chosen
    ]
    states = np.array([shown.states[step] for shown, step in chosen], np.float32)
    each = [task_of[shown] for shown, _ in chosen]
    return Frames(np.stack(images), states, [task.instruction for task in each], each)


def _task_of(shown: Demonstration, wanted: Sequence[Task]) -> Task | None:
    """Returns the wanted task that a demonstration shows, or None if it shows another."""
    if not len(shown.states):
        return None
    likely = shown.tasks if len(shown.tasks) == 1 else FirstFrames([shown]).likeliest(shown.tasks)
    if not set(likely) & set(wanted):
        return None
    task, *twins = (task for task in likely if task.suite == wanted[0].suite)
    if twins:
        raise UnpatchError(
            f"{shown.source} has an episode of '{task.instruction}', which the {task.suite} tasks "
            f"{_numbers([task, *twins])} share, and its first frame does not tell which it shows. "
            "Give LIBERO's HDF5 files, which name their tasks, or leave these out of `tasks`."
        )
    return task


def _check_each_has_one_source(place: Path, by_task: dict[Task, list[Demonstration]]) -> None:
    if lacking := [task for task, episodes in by_task.items() if not episodes]:
        present = [task for task, episodes in by_task.items() if episodes]
        remedy = f", or set `tasks: [{_numbers(present)}]`" if present else ""
        raise UnpatchError(
            f"{place} has no demonstrations of these {lacking[0].suite} tasks: "
            f"{_numbers(lacking)}. The first is {lacking[0].name}. Download them{remedy}."
        )
    for task, episodes in by_task.items():
        if len(sources := sorted({shown.source for shown in episodes})) > 1:
            raise UnpatchError(
                f"{place} holds {task.suite} task {task.index} more than once: in {sources[0]} "
                f"and in {sources[1]}. Give the folder of the one that you mean."
            )


def _cameras(task: Task, demonstrations: Sequence[Demonstration], view: View) -> list[Camera]:
    cameras = FirstFrames(demonstrations).cameras(task, view.cameras)
    for shown in demonstrations:
        if shown.states.shape[1:] != (8,) or not np.isfinite(shown.states).all():
            raise UnpatchError(f"The states in {shown.source} are not 8 finite values: {STATE}.")
    # Eight values may also be joint angles, or hold a quaternion. States of all zeros are accepted.
    start = np.median([np.abs(shown.states[0]) for shown in demonstrations], axis=0)
    points_down = abs(np.linalg.norm(start[3:6]) - np.pi) < MOST_TILT
    plausible = points_down and start[6:].max() < WIDEST_FINGER
    if _is_recognised(cameras) and start.any() and not plausible:
        raise UnpatchError(
            f"The states in {demonstrations[0].source} are not {STATE}: an episode begins at "
            f"{np.array2string(demonstrations[0].states[0], precision=2)}. Give a data set with "
            "LIBERO's own states."
        )
    return cameras


def _is_recognised(cameras: Sequence[Camera]) -> bool:
    return any(camera.difference is not None for camera in cameras)


def _numbers(tasks: Sequence[Task]) -> str:
    return ", ".join(str(task.index) for task in tasks)
