"""Stores patches, SAEs, probes and tuning rounds as named arrays, keyed by how they were made."""

from collections.abc import Mapping
from typing import Any

from safetensors import SafetensorError

from unpatch.artefact import Artefact, parsed, serialised
from unpatch.store.path import StoragePath


class ArtefactStore:
    """A folder with one safetensors file for each artefact."""

    def __init__(self, folder: StoragePath) -> None:
        self._folder = folder

    def get(self, kind: str, key: str) -> Artefact | None:
        """Returns an artefact, or None if its file is missing or cut short."""
        try:
            return parsed(self._file(kind, key).read())
        except FileNotFoundError, SafetensorError:
            return None

    def has(self, kind: str, key: str) -> bool:
        return self._file(kind, key).is_file()

    def put(self, kind: str, key: str, values: Mapping[str, Any]) -> Artefact:
        """Stores values as arrays, and returns them as `get` will."""
        content = serialised(values)
        self._file(kind, key).write(content)
        return parsed(content)

    def delete(self, kind: str, key: str) -> None:
        self._file(kind, key).delete()

    def _file(self, kind: str, key: str) -> StoragePath:
        return self._folder / f"{kind}-{key}.safetensors"
