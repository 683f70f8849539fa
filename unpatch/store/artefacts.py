"""Patches, SAEs, probes and tuning rounds: named arrays, keyed by how they were made."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from unpatch.errors import UnpatchError
from unpatch.store.files import write_atomically


@dataclass(frozen=True)
class Artefact:
    digest: str  # of the content, and so part of the key of whatever uses it
    arrays: Mapping[str, np.ndarray]  # empty in a plan, for one that is yet to be made

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]


def make_artefact(values: Mapping[str, Any]) -> Artefact:
    return _parse(_serialise(values))


class ArtefactStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, kind: str, key: str) -> Artefact | None:
        path = self._path(kind, key)
        try:
            return _parse(path.read_bytes()) if path.exists() else None
        except SafetensorError as error:
            raise UnpatchError(f"{path} is damaged. Delete it and run again to redo it.") from error

    def put(self, kind: str, key: str, values: Mapping[str, Any]) -> Artefact:
        content = _serialise(values)
        write_atomically(self._path(kind, key), content)
        return _parse(content)

    def _path(self, kind: str, key: str) -> Path:
        return self._folder / f"{kind}-{key}.safetensors"


def _serialise(values: Mapping[str, Any]) -> bytes:
    return safetensors.numpy.save(
        {name: np.array(value, order="C") for name, value in values.items()}
    )


def _parse(content: bytes) -> Artefact:
    return Artefact(hashlib.sha256(content).hexdigest()[:32], safetensors.numpy.load(content))
