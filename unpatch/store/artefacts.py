"""Stores patches, SAEs, probes and tuning rounds as named arrays, keyed by how they were made."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from unpatch.store.path import StoragePath


@dataclass(frozen=True)
class Artefact:
    """The named arrays that a stage has made."""

    digest: str  # a hash of the content, which goes into the key of whatever uses it
    arrays: Mapping[str, np.ndarray]  # empty in a plan, for one that is yet to be made

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]


def make_artefact(values: Mapping[str, Any]) -> Artefact:
    """Returns the artefact that storing these values would give, without storing it."""
    return _parse(_serialise(values))


class ArtefactStore:
    """A folder with one safetensors file for each artefact."""

    def __init__(self, folder: StoragePath) -> None:
        self._folder = folder

    def get(self, kind: str, key: str) -> Artefact | None:
        """Returns an artefact, or None if its file is missing or cut short."""
        try:
            return _parse(self._file(kind, key).read())
        except FileNotFoundError, SafetensorError:
            return None

    def put(self, kind: str, key: str, values: Mapping[str, Any]) -> Artefact:
        """Stores values as arrays, and returns them as `get` will."""
        content = _serialise(values)
        self._file(kind, key).write(content)
        return _parse(content)

    def delete(self, kind: str, key: str) -> None:
        self._file(kind, key).delete()

    def _file(self, kind: str, key: str) -> StoragePath:
        return self._folder / f"{kind}-{key}.safetensors"


def _serialise(values: Mapping[str, Any]) -> bytes:
    return safetensors.numpy.save(
        {name: np.array(value, order="C") for name, value in values.items()}
    )


def _parse(content: bytes) -> Artefact:
    return Artefact(hashlib.sha256(content).hexdigest()[:32], safetensors.numpy.load(content))
