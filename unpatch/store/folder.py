"""Opens a run folder, admits one writer at a time, and handles its small JSON files."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unpatch.errors import UnpatchError
from unpatch.store.files import HEX_NAME, UNFINISHED
from unpatch.store.lease import Lease
from unpatch.store.lock import locked
from unpatch.store.migrations import migrated
from unpatch.store.path import StoragePath
from unpatch.store.shards import upgrade

FORMAT_VERSION = 3
MARKER = "unpatch.json"
_PARTS = (
    *("episodes", "errors", "patches"),
    *(f"cache/{name}" for name in ("episodes", "activations", "frames", "artefacts")),
)

type Where = str | os.PathLike[str]


class RunFolder:
    """The folder that holds a run's results, on a disk or in S3.

    Opening one writes nothing, and refuses a folder that holds anything other than a run.
    """

    def __init__(self, where: Where) -> None:
        path = self.path = StoragePath.of(where)
        self.episodes, self.cache, self.report = path / "episodes", path / "cache", path / "report"
        self.errors = path / "errors"
        self._lease = Lease(path / ".leases")
        names = _names_in(path)
        if MARKER in names:
            self._check_format()
        elif others := [name for name in names if name[0] != "." and name != "lost+found"]:
            raise UnpatchError(
                f"{path} holds something else ({others[0]}) and is not an unpatch run. "
                f"Choose a new or empty folder.{_run_nearby(path)}"
            )

    @classmethod
    def existing(cls, where: Where) -> RunFolder:
        """Opens a folder that must already hold a run."""
        if MARKER not in (names := _names_in(path := StoragePath.of(where))):
            why = f"has no {MARKER}" if names else "is empty, or does not exist"
            raise UnpatchError(f"{path} is not an unpatch run: it {why}.{_run_nearby(path)}")
        return cls(where)

    @property
    def exists(self) -> bool:
        return (self.path / MARKER).is_file()

    @property
    def format(self) -> Any:
        return self.read_json(MARKER).get("format")

    @property
    def record(self) -> dict[str, Any]:
        """The content of `run.json`, in the current format."""
        return migrated(self.read_json("run.json"))

    @property
    def progress(self) -> dict[str, Any]:
        """The content of `progress.json`, or nothing if it cannot be read."""
        with contextlib.suppress(UnpatchError):  # no result depends on it
            return self.read_json("progress.json")
        return {}

    def update_record(self, **values: Any) -> None:
        self.write_json("run.json", self.record | values)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Makes this process the only writer until the block ends or the process dies.

        It also removes unfinished files, and upgrades a folder of an older format.
        """
        if not self.exists:
            self.write_json(MARKER, {"format": FORMAT_VERSION})
        with contextlib.ExitStack() as held:
            free = held.enter_context(locked(self.path, to_write=True))
            if not (held.enter_context(self._lease.held()) if free is None else free):
                raise UnpatchError(f"Another unpatch command is writing to {self.path}.")
            held.enter_context(self.path.outages.waited_for())
            for part in (self.path, *(self.path / name for name in _PARTS)):
                for file in part.matching(re.escape(UNFINISHED) + HEX_NAME):
                    file.delete()
            if self.format != FORMAT_VERSION:
                upgrade(self.cache / "episodes")
                upgrade(self.episodes)
                self.write_json(MARKER, {"format": FORMAT_VERSION})
            yield

    def forget_errors(self) -> None:
        """Deletes the tracebacks that earlier commands left in `errors/`."""
        for file in self.errors.matching(rf"{HEX_NAME}\.txt"):
            file.delete()
        if self.errors.is_local:
            with contextlib.suppress(OSError):  # it stays if it holds a user's files
                Path(self.errors.path).rmdir()

    def check_still_writer(self) -> None:
        """Raises if another command has taken the folder over."""
        self._lease.check()

    @property
    def is_being_written(self) -> bool:
        with contextlib.suppress(UnpatchError), locked(self.path, to_write=False) as free:
            return self._lease.is_held() if free is None else not free
        return False  # no writer has made the lock's file yet

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns the JSON object in a file, or an empty one if the file is missing."""
        try:
            values = json.loads((self.path / name).read())
        except FileNotFoundError:
            return {}
        except ValueError:
            values = None
        if not isinstance(values, dict):
            remedy = (
                'Write {"format": 1} into it' if name == MARKER else "Delete it"
            ) + ", and run the same `unpatch run` command again, which repeats no work."
            raise UnpatchError(f"{self.path / name} is damaged: it is not a JSON object. {remedy}")
        return values

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        (self.path / name).write(json.dumps(values, indent=2, default=str).encode() + b"\n")

    def _check_format(self) -> None:
        if self.format not in range(1, FORMAT_VERSION + 1):
            raise UnpatchError(
                f"{self.path / MARKER} gives the format {self.format}, but this unpatch reads "
                f"formats up to {FORMAT_VERSION}. If a newer release wrote it, upgrade."
            )


def _names_in(path: StoragePath) -> list[str]:
    try:
        if path.is_file():
            unpack = " Unpack it first." if path.name.endswith((".zip", ".tar", "gz")) else ""
            raise UnpatchError(f"{path} is a file, not a run folder.{unpack or _run_nearby(path)}")
        return [child.name for child in path.children()]
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise UnpatchError(f"Cannot read {path}: {cause}.") from error


def _run_nearby(path: StoragePath) -> str:
    """Returns a hint if the path is inside a run or holds one, and else an empty string."""
    for near in (path.parent, path.parent.parent, *path.children()[:20]):
        with contextlib.suppress(OSError, ValueError):
            if (near / MARKER).is_file():
                return f" Did you mean the run {near}?"
    return ""
