"""Writes that a crash cannot leave half done."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

UNFINISHED = ".unfinished-"  # Parquet readers skip names that start with a dot


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """The file appears whole when the block ends, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(UNFINISHED + path.name)
    with unfinished.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def write_atomically(path: Path, content: bytes) -> None:
    with atomically(path) as file:
        file.write(content)
