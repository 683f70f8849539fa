"""A run folder: what marks it, who may write to it, and its small JSON files."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from filelock import FileLock, Timeout

from unpatch.errors import UnpatchError
from unpatch.store.files import UNFINISHED
from unpatch.store.lease import Lease
from unpatch.store.migrations import migrated
from unpatch.store.place import Place
from unpatch.store.shards import upgrade

FORMAT_VERSION = 3
MARKER = "unpatch.json"

type Where = str | os.PathLike[str]


class RunFolder:
    """Opening one writes nothing, and refuses a folder that holds anything else."""

    def __init__(self, where: Where) -> None:
        path = self.path = Place.of(where)
        self.episodes, self.cache, self.report = path / "episodes", path / "cache", path / "report"
        self._lease = Lease(path / ".leases")
        if path.is_file():
            raise UnpatchError(f"{path} is a file. The output must be a folder.")
        if self.exists:
            self._check_format()
        elif others := [p.name for p in path.children() if not p.name.startswith(UNFINISHED)]:
            raise UnpatchError(
                f"{path} holds something else ({others[0]}) and is not an unpatch run. "
                "Choose a new or empty folder."
            )

    @classmethod
    def existing(cls, where: Where) -> RunFolder:
        if not (Place.of(where) / MARKER).is_file():
            raise UnpatchError(f"{where} is not an unpatch run: it has no {MARKER}.")
        return cls(where)

    @property
    def exists(self) -> bool:
        return (self.path / MARKER).is_file()

    @property
    def record(self) -> dict[str, Any]:
        return migrated(self.read_json("run.json"))

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Makes this process the only writer, until it is done or dead."""
        if not self.exists:
            self.write_json(MARKER, {"format": FORMAT_VERSION})
        with self._locked(2) if self.path.is_local else self._lease.held() as free:
            if not free:
                raise UnpatchError(f"Another unpatch command is writing to {self.path}.")
            for file in self.path.children(recursive=True):
                if file.name.startswith(UNFINISHED) and file.parent.name != ".leases":
                    file.delete()
            if self.read_json(MARKER)["format"] != FORMAT_VERSION:
                upgrade(self.episodes)
                self.write_json(MARKER, {"format": FORMAT_VERSION})
            yield

    def check_still_writer(self) -> None:
        self._lease.check()

    @property
    def is_being_written(self) -> bool:
        if not self.path.is_local:
            return self._lease.is_held()
        # A folder may be ours only to read.
        with contextlib.suppress(UnpatchError), self._locked(0) as free:
            return not free
        return False

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads((self.path / name).read())
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise UnpatchError(f"{self.path / name} is damaged: it is not JSON.") from error

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        (self.path / name).write(json.dumps(values, indent=2, default=str).encode() + b"\n")

    @contextlib.contextmanager
    def _locked(self, patience: float) -> Iterator[bool]:
        """`status` holds it for an instant. The system lets go of it when its holder dies."""
        lock = FileLock(str(self.path / ".lock"))
        try:
            lock.acquire(timeout=patience)
        except Timeout:
            pass
        except OSError as error:
            raise UnpatchError(f"Cannot lock {self.path}: {error.strerror}.") from error
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def _check_format(self) -> None:
        marker = self.read_json(MARKER)
        version = marker.get("format") if isinstance(marker, dict) else None
        if version not in range(1, FORMAT_VERSION + 1):
            raise UnpatchError(
                f"{self.path / MARKER} gives the format {version}, but this unpatch reads formats "
                f"up to {FORMAT_VERSION}. If a newer release wrote it, upgrade."
            )
