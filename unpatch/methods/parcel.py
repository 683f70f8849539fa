"""Sends a method or a function to a worker, with the user's code and files that it needs."""

import functools
import hashlib
import os
import pickle
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from unpatch.errors import UnpatchError
from unpatch.kernels.seeds import digest
from unpatch.methods import importer
from unpatch.methods.code import code_of
from unpatch.methods.method import Method
from unpatch.policies.paths import files_in

_sent: weakref.WeakValueDictionary[uuid.UUID, Parcel[Any]] = weakref.WeakValueDictionary()


class Parcel[T]:
    """Holds a value. It is packed only if it leaves the process, and unpacked when it is opened.

    The worker needs no shared file system, and need not be able to import the user's module.
    """

    def __init__(self, value: T) -> None:
        self._value, self._id = value, uuid.uuid4()
        _sent[self._id] = self

    def __getstate__(self) -> dict[str, Any]:
        return {"_packed": self._packed, "_id": self._id}

    def open(self) -> T:
        if not hasattr(self, "_value"):
            # Unpacking a notebook's class in its own process would cut it off from its globals.
            original = _sent.get(self._id)
            self._value = original.open() if original else self._unpacked()
        return self._value

    @functools.cached_property
    def _packed(self) -> tuple[Any, ...]:
        value: Any = self._value
        owner = getattr(value, "__self__", value)
        code = code_of(type(owner) if isinstance(owner, Method) else value)
        has_files = isinstance(value, Method) and not value.is_built_in()
        files = {key: _contents(path) for key, path in (value.files() if has_files else {}).items()}
        return code.sources, files, cloudpickle.dumps(value)

    def _unpacked(self) -> Any:
        sources, files, pickled = self._packed
        importer.add_modules(sources)
        try:
            value = pickle.loads(pickled)
        except ImportError as error:
            raise UnpatchError(
                f"Your code imports {error.name}, which the node {os.uname().nodename} lacks "
                f"({error}). unpatch sends your own modules, but libraries must be installed there."
            ) from error
        copies = {key: _copy_of(getattr(value, key), contents) for key, contents in files.items()}
        return value.model_copy(update=copies) if copies else value


def parcelled(value: Any) -> Any:
    """A method or function in a parcel. Any other value travels as it is."""
    return Parcel(value) if isinstance(value, Method) or callable(value) else value


def call_parcelled(policy: Any, device: str, *arguments: Any) -> Any:
    """Calls the function among `arguments` with the policy, the device and the others."""
    opened = [value.open() if isinstance(value, Parcel) else value for value in arguments]
    function: Callable[..., Any] = opened.pop(0)
    return function(policy, device, *opened)


def _contents(path: Path) -> dict[str, bytes]:
    """The bytes of a file or of all in a folder, by their paths from its parent."""
    return {str(file.relative_to(path.parent)): file.read_bytes() for file in files_in(path)}


def _copy_of(path: Path, contents: dict[str, bytes]) -> Path:
    """The path itself if this node has the same there, or else that of a copy in its cache."""
    if _contents(path) == contents:
        return path
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "unpatch")
    folder = cache / digest(hashes)
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=cache))
        for name, content in contents.items():
            (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
            (unfinished / name).write_bytes(content)
        try:
            unfinished.rename(folder)
        except OSError:  # another worker on this node was first
            shutil.rmtree(unfinished)
    return folder / path.name
