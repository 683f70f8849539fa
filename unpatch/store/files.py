"""Writes local files so that a crash cannot leave one half written."""

import contextlib
import os
import uuid
from collections.abc import Buffer, Iterator
from pathlib import Path
from typing import BinaryIO

HEX_NAME = "[0-9a-f]{32}"  # a key or a UUID
UNFINISHED = ".unfinished-"  # Parquet readers skip names that start with a dot


def unfinished_name() -> str:
    """Returns a new name for a file that is still being written."""
    return UNFINISHED + uuid.uuid4().hex


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """Yields a file to write, which appears whole when the block ends, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(unfinished_name())
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_atomically(path: Path, content: Buffer) -> None:
    with atomically(path) as file:
        file.write(content)
