"""Tells why a path that a user has named holds nothing to read."""

import re
from pathlib import Path

from unpatch.errors import UnpatchError

_LFS_POINTER = b"version https://git-lfs."


def check_exists(path: Path, remedy: str = "") -> None:
    if url := re.fullmatch(r"(\w[\w+.-]+):/(.*)", str(path)):  # a Path keeps one of the two slashes
        raise UnpatchError(f"{url[1]}://{url[2]} is a URL. Download it, and give its local path.")
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        raise UnpatchError(f"{path} does not exist. {remedy}".strip()) from None
    except (OSError, ValueError) as error:
        raise UnpatchError(f"{path} cannot be opened: {error}.") from error


def why_unreadable(file: Path) -> str | None:
    """For a file that its reader has failed on: the cause, if that is not its format."""
    try:
        with file.open("rb") as content:
            start = content.read(len(_LFS_POINTER))
    except FileNotFoundError:
        return f"{file} is missing. Download it."
    except OSError as error:
        return f"{file} cannot be opened: {error.strerror}."
    if start == _LFS_POINTER:
        return f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its clone."
    return None
