"""Keeps track of which files in `report/` are unpatch's, since users keep and edit theirs there."""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from unpatch.errors import UnpatchError
from unpatch.store.folder import RunFolder
from unpatch.store.path import StoragePath

_INDEX = "report/.written.json"
_NAME = r"((tables|figures)/)?[a-z0-9-]+\.[a-z]+"  # a copied folder's index may list anything
_CSV_START = b"policy,suite,seed,attack,exposure,defense,strength,threshold,"


def is_whole(folder: RunFolder, source: str) -> bool:
    """Whether the report was made from `source`, and is still as it was written."""
    index = _index(folder)
    return index.get("source") == source and len(_unchanged(folder)) == len(index["files"])


def replace_report(folder: RunFolder, files: Mapping[str, bytes], source: str) -> None:
    """A user's file that has the name of one of these is renamed, and never overwritten."""
    remove_report(folder)
    for name, content in files.items():
        file = folder.report / name
        if file.is_file() and not content.startswith(file.read()):  # else it was only cut short
            file.move(_free_name(file))
    digests = {name: _digest(content) for name, content in files.items()}
    folder.write_json(_INDEX, {"files": digests, "source": source})
    for name, content in files.items():
        (folder.report / name).write(content)


def remove_report(folder: RunFolder) -> None:
    for file in _unchanged(folder):
        file.delete()


def _unchanged(folder: RunFolder) -> list[StoragePath]:
    """Format 2 listed its files without their digests, and format 1 did not list its two."""
    listed = _index(folder).get("files")

    def is_ours(name: str, content: bytes) -> bool:
        if isinstance(listed, dict):
            return listed[name] == _digest(content)
        return bool(listed) or content.startswith(_CSV_START)

    names = listed or ("summary.csv", "detection.csv")
    files = {name: folder.report / name for name in names if re.fullmatch(_NAME, name)}
    return [file for name, file in files.items() if file.is_file() and is_ours(name, file.read())]


def _index(folder: RunFolder) -> dict[str, Any]:
    with contextlib.suppress(UnpatchError):  # if it is damaged, no file is known to be ours
        return folder.read_json(_INDEX)
    return {}


def _free_name(file: StoragePath) -> StoragePath:
    name = PurePosixPath(file.name)
    names = (file.parent / f"{name.stem}.yours-{n}{name.suffix}" for n in itertools.count(1))
    return next(other for other in names if not other.is_file())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
