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

from unpatch.errors import UnpatchError
from unpatch.policies import own_code


class Source(NamedTuple):
    path: str  # on the driver, which is the one that an error should name
    text: bytes


def look_beside(module: str, folders: Iterable[Path]) -> None:
    """Makes `module` importable from the first of the folders that holds it, if one does."""
    importlib.invalidate_caches()  # the file may have been written a moment ago
    for folder in (str(folder.absolute()) for folder in folders):
        if not (file := _file_of(module, Path(folder))):
            continue
        if (
            own_code.is_own(file.resolve())
            and own_code.unit_of(module)
            and not own_code.own_unit(module)
        ):
            raise UnpatchError(f"{file} has the name of an installed module. Rename it.")
        # Another config's folder may have had modules of the same names.
        here = {path.name.removesuffix(".py") for path in Path(folder).iterdir()}
        for name in [n for n in (*sys.modules, *_finder.sources) if n.partition(".")[0] in here]:
            if _lies_elsewhere(name, Path(folder)):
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


def _file_of(module: str, folder: Path) -> Path | None:
    stem = folder.joinpath(*module.split("."))
    return next((f for f in (stem / "__init__.py", Path(f"{stem}.py")) if f.is_file()), None)


def _lies_elsewhere(module: str, folder: Path) -> bool:
    """Whether the folder has this module, but another of the user's has been taken for it."""
    loaded = getattr(sys.modules.get(module), "__file__", None)
    origin = loaded or getattr(_finder.sources.get(module), "path", None)
    file = _file_of(module, folder)
    return bool(file and origin and own_code.is_own(Path(origin).resolve())) and (
        Path(str(origin)).resolve() != Path(str(file)).resolve()
    )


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
