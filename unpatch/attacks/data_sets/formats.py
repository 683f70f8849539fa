"""Finds the data sets at a path, and reads each in its format."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from unpatch.attacks.data_sets import hdf5, rlds
from unpatch.attacks.data_sets.demonstration import Demonstration
from unpatch.attacks.data_sets.lerobot import INFO, LeRobotSet
from unpatch.attacks.paths import check_exists
from unpatch.errors import UnpatchError
from unpatch.sim.tasks import Task

_FROM_THE_HUB = (
    "For a data set on the Hugging Face hub, run `hf download NAME --repo-type dataset "
    "--local-dir FOLDER`, and give that folder."
)


def demonstrations_at(place: Path, tasks: Sequence[Task]) -> Iterator[Demonstration]:
    """Yields the demonstrations that may show one of `tasks`, from a file or a folder."""
    check_exists(place, _FROM_THE_HUB)
    found = sorted(_contents(place))
    sets = [path for path in found if path.is_dir()]
    files = [path for path in found if path.suffix.lower() in hdf5.SUFFIXES]
    shards = [path for path in found if rlds.SHARD.fullmatch(path.name)]
    if not (sets or files or shards):
        raise UnpatchError(_why_nothing_is_at(place))
    for folder in sets:
        yield from LeRobotSet(folder).demonstrations(tasks)
    yield from hdf5.demonstrations_in(files, tasks)
    yield from rlds.demonstrations_in(shards, tasks)


def _contents(place: Path) -> Iterator[Path]:
    """Yields the folders of LeRobot data sets, and the files outside them.

    Links are followed, since data is often kept on another disk. Hidden names are skipped: the
    hub's client keeps unfinished downloads in `.cache`, and macOS leaves `._` files.
    """
    if not place.is_dir():
        yield place
        return
    entered = set()
    for root, folders, names in os.walk(place, followlinks=True):
        here = Path(root)
        if here.resolve() in entered:
            folders.clear()
        elif (here / INFO).exists():
            folders.clear()
            yield here
        else:
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            yield from (here / name for name in names if not name.startswith("."))
        entered.add(here.resolve())


def _why_nothing_is_at(place: Path) -> str:
    if whole := next((folder for folder in place.parents if (folder / INFO).exists()), None):
        return f"{place} is only a part of a LeRobot data set. Give its folder, {whole}."
    if not os.access(place, os.R_OK):
        return f"{place} cannot be opened: you have no permission to read it."
    return (
        f"{place} has no demonstrations: it holds no LeRobot data set (with its {INFO}), no HDF5 "
        "file and no RLDS data set (TFRecord files). Unpack an archive first. Pictures alone do "
        "not suffice, since each frame needs its task and the robot's state."
    )
