"""Patches, SAEs, probes and tuning rounds: named arrays, keyed by how they were made."""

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
    digest: str  # of the content, and so part of the key of whatever uses it
    arrays: Mapping[str, np.ndarray]  # empty in a plan, for one that is yet to be made

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]


def make_artefact(values: Mapping[str, Any]) -> Artefact:
    return _parse(_serialise(values))


class ArtefactStore:
    def __init__(self, folder: StoragePath) -> None:
        self._folder = folder

    def get(self, kind: str, key: str) -> Artefact | None:
        """One that is cut short counts as not made, and so is made again."""
        try:
            return _parse(self._file(kind, key).read())
        except FileNotFoundError, SafetensorError:
            return None

    def put(self, kind: str, key: str, values: Mapping[str, Any]) -> Artefact:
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
