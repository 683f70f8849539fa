"""Finds the user's own code that a class imports, since an edit there may change its results.

Imports are read from the source, not watched as they happen. So those inside functions count too,
and the answer does not depend on what this process has imported before.
"""

import ast
import functools
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_IMPORTERS = ("import_module", "__import__")
_LIBRARIES = [
    Path(folder).resolve()
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[1]),  # unpatch's own behaviour has its own place in the keys
    )
]


def imported_by(module: str) -> tuple[str, ...]:
    """Its top-level package, then the other packages and modules of the user's that it reaches."""
    top = module.partition(".")[0]
    return (top, *(unit for unit in reached_from([top]) if unit != top))


def reached_from(units: Iterable[str]) -> list[str]:
    """These packages and modules, and all others of the user's that their imports lead to."""
    found = set(waiting := list(units))
    while waiting:
        reached = {own_unit(name) for name in set(_imports(waiting.pop()))}
        waiting += (new := [unit for unit in reached if unit and unit not in found])
        found.update(new)
    return sorted(found)


def modules_of(units: Iterable[str]) -> dict[str, Path]:
    """The source file of each module in these packages and modules, by the module's name."""
    modules = {}
    for unit in units:
        folders = getattr(_spec(unit), "submodule_search_locations", None)
        for path in (path for path in files_of([unit]) if path.suffix == ".py"):
            inside = path.relative_to(folders[0]).with_suffix("").parts if folders else ()
            modules[".".join([unit, *inside]).removesuffix(".__init__")] = path
    return modules


def files_of(units: Iterable[str]) -> list[Path]:
    """A package counts whole, since it may load any part of itself by name."""
    files = []
    for spec in filter(None, map(_spec, units)):
        if folders := spec.submodule_search_locations:
            files += sorted(path for folder in folders for path in Path(folder).rglob("*.py"))
        elif spec.has_location:
            files.append(Path(str(spec.origin)))
    return files


def unforeseen(modules: Iterable[str], units: tuple[str, ...], known: Iterable[Path]) -> list[str]:
    """The user's code that `units` lack, now that building the class has loaded `modules`.

    It may have put a folder on sys.path, or loaded a file beside it by a name that it worked out.
    """
    top = sys.modules[units[0]]
    home = Path(next(iter(getattr(top, "__path__", [top.__file__])))).parent.resolve()
    covered = {path.resolve() for path in (*files_of(units), *known)}
    paths = {name: _file_of(sys.modules.get(name)) for name in modules}
    beside = [
        name
        for name, path in paths.items()
        if path and path.is_relative_to(home) and is_own(path) and path not in covered
    ]
    reachable = [
        unit
        for unit in imported_by(units[0])
        if not covered.issuperset(path.resolve() for path in files_of([unit]))
    ]
    return sorted({*beside, *reachable})


def _file_of(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file).resolve() if isinstance(file, str) and Path(file).is_file() else None


def _imports(unit: str) -> Iterator[str]:
    for path in files_of([unit]):
        if path.suffix == ".py":
            yield from _written_imports(path.read_bytes(), unit)
    # What it got by a name that it worked out while it was imported.
    for value in list(vars(sys.modules[unit]).values()) if unit in sys.modules else ():
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] != unit:
            yield value.__name__


@functools.lru_cache(maxsize=4096)  # each suite and seed asks again
def _written_imports(source: bytes, unit: str) -> list[str]:
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:  # so nothing can import it either
        return []
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom(module=module, level=level):
                # A relative import leaves its unit only in a folder without __init__.py.
                above = unit.split(".")[:-level] if level else []
                if above or not level:
                    base = ".".join([*above, *filter(None, [module])])
                    names += [f"{base}.{alias.name}" for alias in node.names]
            case ast.Call(
                func=ast.Name(id=called) | ast.Attribute(attr=called),
                args=[ast.Constant(value=str(name)), *_],
            ) if called in _IMPORTERS:
                names.append(name)
    return names


def unit_of(name: str) -> str:
    """The outermost package or module that holds the module `name`, or "" if there is none.

    A folder without __init__.py is neither, since it may as well be one of data or logs.
    """
    parts = name.split(".")
    for end in range(1, len(parts) + 1):
        unit = ".".join(parts[:end])
        if unit == "__main__" or not (spec := _spec(unit)):
            break
        if spec.has_location:
            return unit
    return ""


def own_unit(name: str) -> str | None:
    """As `unit_of`, but None unless the code is the user's own, and not a library's."""
    spec = _spec(unit) if (unit := unit_of(name)) else None
    return unit if spec and is_own(Path(str(spec.origin)).resolve()) else None


def _spec(name: str) -> ModuleSpec | None:
    """Finds a module without importing anything."""
    parent, _, last = name.rpartition(".")
    if not parent:
        try:
            return importlib.util.find_spec(name)
        except ValueError, ImportError:  # a module that was made in memory, or no name at all
            return None
    folders = getattr(_spec(parent), "submodule_search_locations", None)
    return PathFinder.find_spec(last, list(folders)) if folders else None


def is_own(path: Path) -> bool:
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not installed and not any(path.is_relative_to(folder) for folder in _LIBRARIES)
