"""Keeps track of which files of a report are unpatch's, since users keep and edit theirs there."""

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from unpatch.errors import UnpatchError
from unpatch.store.folder import MARKER, RunFolder, Where
from unpatch.store.path import StoragePath

_INDEX = ".written.json"
_NAME = r"((tables|figures)/)?[a-z0-9-]+\.[a-z]+"  # a copied folder's index may list anything
_CSV_START = b"policy,suite,seed,attack,exposure,defense,strength,threshold,"


class Destination(NamedTuple):
    """The folder that a report is written to."""

    path: StoragePath
    in_run: bool  # whether it is the run's own `report/`, and not a folder of the user's


def resolved(path: StoragePath) -> StoragePath:
    """Follows links and `..` in a local path."""
    return StoragePath.of(os.path.realpath(path.path)) if path.is_local else path


def destination_in(folder: RunFolder) -> Destination:
    return Destination(folder.report, in_run=True)


def destination_of(out: Where | None, folders: list[RunFolder]) -> Destination:
    """Checks `--out`. The only part of a run that it may name is a single run's own `report/`."""
    if out is None:
        if len(folders) > 1:
            raise UnpatchError("A report over several runs needs a folder of its own: add --out.")
        return destination_in(folders[0])
    path = StoragePath.of(out)
    place = resolved(path)
    if len(folders) == 1 and str(place) == str(resolved(folders[0].report)):
        return destination_in(folders[0])
    while place.name:
        if place.is_file():
            raise UnpatchError(f"{place} is a file, but --out is the folder for the report.")
        if (place / MARKER).is_file():
            raise UnpatchError(
                f"--out {path} would write into the run {place}. Choose a folder outside any run."
            )
        place = place.parent
    return Destination(path, in_run=False)


def is_whole(destination: Destination, source: str) -> bool:
    """Tells whether the report was made from `source`, and is still as it was written."""
    index = _index(destination)
    return index.get("source") == source and len(_unchanged(destination)) == len(index["files"])


def replace_report(destination: Destination, files: Mapping[str, bytes], source: str) -> None:
    """Writes the files. A user's version of one of them is renamed, and never overwritten."""
    folder = destination.path
    if not destination.in_run:
        _check_none_is_the_users(destination, files)
    _remove(destination)
    for name, content in files.items():
        file = folder / name
        if file.is_file() and not content.startswith(file.read()):  # else it was only cut short
            file.move(_free_name(file))
    index = {"files": {name: _digest(content) for name, content in files.items()}, "source": source}
    (folder / _INDEX).write(json.dumps(index, indent=2).encode() + b"\n")
    for name, content in files.items():
        (folder / name).write(content)


def remove_report(folder: RunFolder) -> None:
    """Deletes the files of a run's report that are as unpatch wrote them."""
    _remove(destination_in(folder))


def _remove(destination: Destination) -> None:
    for file in _unchanged(destination):
        file.delete()


def _check_none_is_the_users(destination: Destination, files: Mapping[str, bytes]) -> None:
    """In a folder of the user's, even renaming a file could break their paper."""
    listed = _index(destination).get("files") or ()
    for name in files:
        if name not in listed and (file := destination.path / name).is_file():
            raise UnpatchError(
                f"{file} is in the way, and unpatch did not write it. Move it, or choose another "
                "folder for --out."
            )


def _unchanged(destination: Destination) -> list[StoragePath]:
    """Format 2 listed its files without their digests, and format 1 did not list its two."""
    listed = _index(destination).get("files")

    def is_ours(name: str, content: bytes) -> bool:
        if isinstance(listed, dict):
            return listed[name] == _digest(content)
        return destination.in_run and (bool(listed) or content.startswith(_CSV_START))

    names = listed or ("summary.csv", "detection.csv")
    files = {name: destination.path / name for name in names if re.fullmatch(_NAME, name)}
    return [file for name, file in files.items() if file.is_file() and is_ours(name, file.read())]


def _index(destination: Destination) -> dict[str, Any]:
    """If the index is missing or damaged, no file is known to be unpatch's."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        if isinstance(index := json.loads((destination.path / _INDEX).read()), dict):
            return index
    return {}


def _free_name(file: StoragePath) -> StoragePath:
    name = PurePosixPath(file.name)
    names = (file.parent / f"{name.stem}.yours-{n}{name.suffix}" for n in itertools.count(1))
    return next(other for other in names if not other.is_file())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
