"""What a stage makes, such as a patch or a probe: named arrays, with a digest of their content."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy


class Artefact:
    """Arrays by name. Its `digest` is part of the key of whatever uses it."""

    def __init__(self, digest: str, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        """Without `arrays`, it stands for one that a dry run has found to be missing."""
        self.digest, self._arrays = digest, arrays

    @property
    def arrays(self) -> Mapping[str, np.ndarray]:
        if self._arrays is None:
            raise NotMade(self.digest)
        return self._arrays

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]


class NotMade(BaseException):
    """Ends a stage that reads, in a dry run, a result that only a real run would have.

    It is no error, so a method's own `except Exception` must not catch it. Its argument names
    what is missing.
    """


def make_artefact(values: Mapping[str, Any]) -> Artefact:
    return parsed(serialised(values))


def serialised(values: Mapping[str, Any]) -> bytes:
    arrays = {name: np.array(value, order="C") for name, value in values.items()}
    return safetensors.numpy.save(arrays)


def parsed(content: bytes) -> Artefact:
    return Artefact(hashlib.sha256(content).hexdigest()[:32], safetensors.numpy.load(content))
