"""Keeps copies of a policy's files on a node that does not share the driver's disk."""

import io
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unpatch.kernels.seeds import digest
from unpatch.policies.fingerprint import file_hash
from unpatch.policies.spec import PolicySpec

BYTES_PER_PIECE = 2**26


class Copies:
    """A node's copies of a policy's files.

    Each copy keeps its original path, below a cache folder for this set of files. A node that can
    read the originals uses those instead.
    """

    def __init__(self, hashes: Mapping[Path, str]) -> None:
        self._hashes = hashes
        self._has_originals = all(self._is_whole(path, path) for path in hashes)
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._root = cache / "unpatch" / digest({str(path): h for path, h in hashes.items()})

    def lacking(self) -> list[Path]:
        """Returns the files that are missing on this node, or differ from the driver's."""
        return [path for path in self._hashes if not self._is_whole(self._moved(path), path)]

    def write(self, path: Path, offset: int, piece: bytes) -> None:
        """Appends a piece to the copy of a file. An empty piece completes the file."""
        target = self._moved(path)
        # An unfinished file is kept apart, since a loader may read every file in its folder.
        unfinished = self._root / f".{os.uname().nodename}-{os.getpid()}"
        target.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("ab" if offset else "wb") as file:
            file.write(piece)
        if not piece:
            unfinished.replace(target)

    def relocated(self, spec: PolicySpec) -> PolicySpec:
        """Returns the spec with every path in it, however deep, pointing at the copies."""
        moved, buffer = self._moved, io.BytesIO()

        class Mover(pickle.Pickler):
            def reducer_override(self, value: Any) -> Any:
                return (Path, (str(moved(value)),)) if isinstance(value, Path) else NotImplemented

        Mover(buffer).dump(spec)
        return pickle.loads(buffer.getvalue())

    def _moved(self, path: Path) -> Path:
        return path if self._has_originals else self._root / os.path.abspath(path)[1:]  # noqa: PTH100

    def _is_whole(self, copy: Path, original: Path) -> bool:
        return os.access(copy, os.R_OK) and file_hash(copy) == self._hashes[original]
