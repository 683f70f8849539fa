"""A run folder: what marks it, who may write to it, and its small JSON files."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from unpatch.errors import UnpatchError
from unpatch.store.files import UNFINISHED, write_atomically

FORMAT_VERSION = 1
MARKER = "unpatch.json"


class RunFolder:
    """Opening one writes nothing, and refuses a folder that holds anything else."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.episodes, self.cache, self.report = path / "episodes", path / "cache", path / "report"
        if path.exists() and not path.is_dir():
            raise UnpatchError(f"{path} is a file. The output must be a folder.")
        if self.exists:
            self._check_format()
        elif other := next((p for p in path.glob("*") if p.name != UNFINISHED + MARKER), None):
            raise UnpatchError(
                f"{path} holds something else ({other.name}) and is not an unpatch run. "
                "Choose a new or empty folder."
            )

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        if not (path / MARKER).exists():
            raise UnpatchError(f"{path} is not an unpatch run: it has no {MARKER}.")
        return cls(path)

    @property
    def exists(self) -> bool:
        return (self.path / MARKER).exists()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Makes this process the only writer. The system lets go of the lock if it dies."""
        try:
            if not self.exists:
                self.write_json(MARKER, {"format": FORMAT_VERSION})
            lock = self._lock().acquire(timeout=2)  # `status` holds it for an instant
        except Timeout as error:
            raise UnpatchError(f"Another unpatch command is writing to {self.path}.") from error
        except OSError as error:
            raise UnpatchError(f"Cannot write to {self.path}: {error.strerror}.") from error
        with lock:
            for leftover in self.path.rglob(UNFINISHED + "*"):
                leftover.unlink()
            yield

    @property
    def is_being_written(self) -> bool:
        try:
            with self._lock().acquire(timeout=0):
                return False
        except OSError as error:  # also a folder that is ours only to read
            return isinstance(error, Timeout)

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.path / name
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise UnpatchError(f"{path} is damaged: it is not JSON.") from error

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        write_atomically(
            self.path / name, json.dumps(values, indent=2, default=str).encode() + b"\n"
        )

    def _lock(self) -> FileLock:
        return FileLock(self.path / ".lock")

    def _check_format(self) -> None:
        marker = self.read_json(MARKER)
        version = marker.get("format") if isinstance(marker, dict) else None
        if version != FORMAT_VERSION:
            raise UnpatchError(
                f"{self.path / MARKER} gives the format {version}, but this unpatch reads "
                f"format {FORMAT_VERSION}. If a newer release wrote it, upgrade."
            )
