"""Finds the code behind a user's class, so that keys notice an edit and other nodes can run it."""

import ast
import importlib
import sys
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from unpatch.kernels.seeds import digest
from unpatch.methods import importer
from unpatch.methods.importer import Source
from unpatch.methods.live_code import described, is_importable
from unpatch.policies import own_code


class Definition(NamedTuple):
    """Where and when a class was defined, to tell whether its file has been edited since."""

    file: str | None
    nanoseconds: int

    @classmethod
    def now(cls, module: str) -> Definition:
        return cls(getattr(sys.modules.get(module), "__file__", None), time.time_ns())


class Code(NamedTuple):
    fingerprint: str
    sources: dict[str, Source]  # the user's modules that it needs, by name


# A run keeps to the code that it began with, even if a file is edited meanwhile.
_known: weakref.WeakKeyDictionary[Any, Code] = weakref.WeakKeyDictionary()


def code_of(subject: Any) -> Code:
    """The code of a class or function. That of unpatch itself is on every node already."""
    if subject.__module__.startswith("unpatch."):
        return Code("", {})
    if subject not in _known:
        _known[subject] = _read(subject)
    return _known[subject]


def up_to_date[T: type](cls: T, definition: Definition) -> T:
    """The class as its files define it now. They are imported again if they have been edited."""
    if cls.__module__.startswith("unpatch."):
        return cls
    newest: Any = getattr(sys.modules.get(cls.__module__), cls.__qualname__, cls)
    is_from_a_file = definition.file and cls.__module__ != "__main__"
    if (
        is_from_a_file
        and getattr(newest, "definition", Definition(None, 0)).file == definition.file
    ):
        cls, definition = newest, newest.definition
    before, now = _known.get(cls), _read(cls)
    if before:
        edited = before.sources != now.sources
    else:
        edited = any(
            Path(s.path).stat().st_mtime_ns > definition.nanoseconds for s in now.sources.values()
        )
    if edited and is_importable(cls):
        importer.replace_modules(now.sources)
        module = importlib.import_module(cls.__module__)
        cls = getattr(module, cls.__qualname__)
        now = _read(cls)
    _known[cls] = now
    return cls


def folder_of(cls: type) -> str | None:
    """The folder from which a class's module can be imported, if it has a file."""
    if not (source := code_of(cls).sources.get(cls.__module__)):
        return None
    path = Path(source.path)
    return str(path.parents[cls.__module__.count(".") + (path.name == "__init__.py")])


def _read(subject: Any) -> Code:
    if is_importable(subject):
        sources = _sources([own_code.unit_of(subject.__module__)])
        description: Any = subject.__qualname__
    else:  # a script or a notebook defines it
        description, modules = described(subject)
        sources = _sources(filter(None, map(own_code.own_unit, sorted(modules))))
    texts = {name: _meaning(name, source, subject) for name, source in sources.items()}
    return Code(digest(description, texts), sources)


def _sources(units: Iterable[str]) -> dict[str, Source]:
    files = own_code.modules_of(own_code.reached_from(units))
    return {name: Source(str(path), path.read_bytes()) for name, path in files.items()}


def _meaning(module: str, source: Source, subject: Any) -> str:
    """The source without its comments and layout, and without methods that the subject ignores.

    So an edit to one of two methods in a file remakes the results of that one only.
    """
    try:
        tree = ast.parse(source.text)
    except SyntaxError, ValueError:  # a part of a package that nothing can import
        return ""
    if module == subject.__module__:
        tree.body = [node for node in tree.body if not _is_unrelated(node, tree, subject)]
    return ast.unparse(tree)


def _is_unrelated(node: ast.stmt, tree: ast.Module, subject: Any) -> bool:
    """Whether the node defines another attack or defense, which nothing else in the file names."""
    if not isinstance(node, ast.ClassDef) or node.name == subject.__name__:
        return False
    is_method = hasattr(getattr(sys.modules[subject.__module__], node.name, None), "definition")
    others = (ast.unparse(other) for other in tree.body if other is not node)
    return is_method and not any(node.name in text for text in others)
