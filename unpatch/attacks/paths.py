"""Tells why a path that a user has named holds nothing to read."""

from pathlib import Path

from unpatch.errors import UnpatchError
from unpatch.policies.paths import refuse_lfs_pointer


def check_exists(path: Path, remedy: str = "") -> None:
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        raise UnpatchError(f"{path} does not exist. {remedy}".strip()) from None
    except (OSError, ValueError) as error:
        raise UnpatchError(f"{path} cannot be opened: {error}.") from error


def why_unreadable(file: Path) -> str | None:
    """Explains why a reader failed on a file, or returns None if the cause is its content."""
    try:
        refuse_lfs_pointer(file)
    except UnpatchError as error:
        return str(error)
    except FileNotFoundError:
        return f"{file} is missing. Download it."
    except OSError as error:
        return f"{file} cannot be opened: {error.strerror}."
    return None
