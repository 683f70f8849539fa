"""Hashes files by their content."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

from unpatch.kernels.seeds import digest


def fingerprint(paths: Iterable[Path]) -> str:
    """Returns one hash of the files' contents, in this order. Their names play no part."""
    return digest([file_hash(path) for path in paths])


def file_hash(path: Path) -> str:
    """Returns a file's SHA-256, which is cached until the file changes."""
    status = path.stat()
    return _hash(path, status.st_ino, status.st_size, status.st_ctime_ns)


@functools.cache  # a checkpoint has gigabytes, and each suite and seed asks again
def _hash(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
