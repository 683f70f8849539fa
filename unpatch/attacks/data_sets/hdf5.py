"""Reads LIBERO's HDF5 files, and those regenerated from them. Each file holds one task."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

from unpatch.attacks.data_sets.demonstration import Demonstration, all_tasks, reading, words_of
from unpatch.errors import UnpatchError
from unpatch.sim.tasks import Task

SUFFIXES = (".hdf5", ".h5", ".hd5")
_STATE = ("ee_states", "gripper_states")


def demonstrations_in(files: Sequence[Path], tasks: Sequence[Task]) -> Iterator[Demonstration]:
    """Yields the demonstrations in those files that hold one of `tasks`."""
    known = {words_of(task.name) for task in all_tasks()}
    names = {f: name if (name := words_of(f.stem)) in known else _name_inside(f) for f in files}
    for task in tasks:
        for file in (file for file in files if names[file] == words_of(task.name)):
            with reading(file):
                yield from [_demonstration(file, task, group) for group in _groups(file)]


def _name_inside(file: Path) -> str:
    """Reads the task's name from inside a file, for a file that has been renamed."""
    with reading(file), h5py.File(file) as content:
        recorded = content["data"].attrs.get("bddl_file_name", "") if "data" in content else ""
        return words_of(Path(str(recorded)).stem)


def _groups(file: Path) -> list[h5py.Group]:
    content = h5py.File(file)
    _check_has(file, content, "data")
    return list(content["data"].values())


def _demonstration(file: Path, task: Task, group: h5py.Group) -> Demonstration:
    for name in _STATE:
        _check_has(file, group, f"obs/{name}")
    seen = group["obs"]
    states = np.hstack([seen[name][()] for name in _STATE])
    keys = tuple(key for key, array in seen.items() if getattr(array, "shape", ())[3:] == (3,))
    frame = functools.partial(_frame, file, seen)
    return Demonstration(file, (task,), states, keys, frame, upside_down=True)


def _frame(file: Path, seen: h5py.Group, key: str, step: int) -> np.ndarray:
    with reading(file):
        return seen[key][step]


def _check_has(file: Path, group: h5py.Group, name: str) -> None:
    if name not in group:
        raise UnpatchError(
            f"{file} is not in LIBERO's layout: {group.name} has no {name}. Give LIBERO's own "
            "demonstrations, or those that OpenVLA's script regenerates from them."
        )
