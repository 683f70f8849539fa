"""Imports a user's modules: from beside their config, or from sources that a driver has sent."""

import importlib
import importlib.abc
import importlib.util
import linecache
import sys
from collections.abc import Iterable, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from unpatch.policies import own_code


class Source(NamedTuple):
    path: str  # on the driver, which is the one that an error should name
    text: bytes


def look_beside(module: str, folders: Iterable[Path]) -> None:
    """Makes `module` importable from the first of the folders that holds it, if one does."""
    top = module.partition(".")[0]
    importlib.invalidate_caches()  # the file may have been written a moment ago
    for folder in (str(folder.absolute()) for folder in folders):
        if not PathFinder.find_spec(top, [folder]):
            continue
        file = Path(folder, *module.split("."))
        if not (file.with_suffix(".py").is_file() or (file / "__init__.py").is_file()):
            continue
        if importlib.util.find_spec(top) and not own_code.own_unit(module):
            raise ValueError(f"{file} has the name of an installed module. Rename it")
        # Another config's folder may have had modules of the same names.
        for name, loaded in list(sys.modules.items()):
            origin = getattr(loaded, "__dict__", {}).get("__file__")
            rival = Path(folder, *name.split("."))
            shadowed = rival.with_suffix(".py").is_file() or (rival / "__init__.py").is_file()
            elsewhere = origin and not Path(origin).resolve().is_relative_to(Path(folder).resolve())
            if shadowed and elsewhere and own_code.own_unit(name):
                _forget(name)
        sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
        return


def add_modules(sources: Mapping[str, Source]) -> None:
    """From now on, these modules are imported from their sources here, and not from a disk."""
    if sources and _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.sources.update(sources)


def replace_modules(sources: Mapping[str, Source]) -> None:
    """As `add_modules`, also for those that are imported already."""
    for name in sources:
        _forget(name)
    add_modules(sources)


def _forget(name: str) -> None:
    sys.modules.pop(name, None)
    _finder.sources.pop(name, None)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.sources:
            # A folder without __init__.py has no source, and this node may not have it at all.
            holds_one = any(other.startswith(f"{name}.") for other in self.sources)
            missing = holds_one and not PathFinder.find_spec(name, path)
            return ModuleSpec(name, None, is_package=True) if missing else None
        file = Path(self.sources[name].path)
        folders = [str(file.parent)] if file.name == "__init__.py" else None
        return importlib.util.spec_from_file_location(
            name, file, loader=self, submodule_search_locations=folders
        )

    def exec_module(self, module: ModuleType) -> None:
        path, text = self.sources[module.__name__]
        lines = importlib.util.decode_source(text).splitlines(keepends=True)
        linecache.cache[path] = (len(text), None, lines, path)  # for tracebacks
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))


_finder = _Finder()
