"""Writes that a crash cannot leave half done."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from unpatch.errors import UnpatchError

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


def write_parquet(path: Path, table: pa.Table) -> None:
    with atomically(path) as file:
        pq.write_table(table, file, compression="zstd")


def parquet_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.parquet"))


def read_parquet(path: Path, columns: list[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            return file.read(columns)
    except (pa.ArrowInvalid, OSError) as error:
        raise UnpatchError(
            f"{path} is damaged or missing ({error}). Delete it and run again to redo its part."
        ) from error
