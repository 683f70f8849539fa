"""Finds the class that a config's `kind` names: ours, an installed package's, or `module:Class`."""

import importlib.metadata
import pkgutil
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unpatch.fields import folded, suggestion
from unpatch.methods.code import up_to_date
from unpatch.methods.method import Method


@dataclass(frozen=True)
class Registry[M: Method]:
    """The attacks or the defenses that a config can name."""

    base: type[M]
    group: str  # of the entry points with which installed packages offer theirs
    built_in: Mapping[str, str]  # `module:Class` by kind
    default: str  # the kind of an entry that names none
    implied_by: tuple[str, ...] = ()  # kinds that an entry implies by having a key of that name

    def find(self, kind: Any) -> type[M]:
        """Takes a name or a class. Raises `ValueError`, with a message for the user."""
        reference = kind.__qualname__ if isinstance(kind, type) else self._reference(kind)
        try:
            found = kind if isinstance(kind, type) else pkgutil.resolve_name(reference)
            if is_method := isinstance(found, type) and issubclass(found, self.base):
                found = up_to_date(found, found.definition)
                found.model_rebuild()
        except (Exception, SystemExit) as error:  # the user's module may raise anything
            raise ValueError(_import_failure(reference, error)) from error
        if not is_method:
            raise ValueError(f"{kind} is not a subclass of unpatch.{self.base.__name__}")
        return found

    def built_in_classes(self) -> list[type[M]]:
        return [pkgutil.resolve_name(reference) for reference in self.built_in.values()]

    def _reference(self, kind: Any) -> str:
        if isinstance(kind, str) and ":" in kind:
            module, _, name = kind.strip().partition(":")
            if module.endswith(".py") or "/" in module:
                raise ValueError(
                    f"{module} is a path. Put the file beside the config or on PYTHONPATH, and "
                    f"name the class as {Path(module).stem}:{name}"
                )
            return kind.strip()
        if isinstance(kind, str) and folded(kind) in self.built_in:
            return self.built_in[folded(kind)]
        offered = importlib.metadata.entry_points(group=self.group)
        references = {point.value for point in offered if folded(point.name) == folded(kind)}
        if len(references) > 1:
            rivals = " and ".join(sorted(references))
            raise ValueError(f"two packages offer '{kind}'. Name one of {rivals}")
        if not references:
            raise ValueError(
                f"'{kind}' is no kind of {self.base.__name__.lower()}, nor a class named as "
                f"module:Class. {suggestion(folded(kind), [*self.built_in, *offered.names])}"
            )
        return references.pop()


def _import_failure(reference: str, error: BaseException) -> str:
    module = reference.partition(":")[0]
    text = f"cannot import {reference} ({type(error).__name__}: {error})"
    if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
        return f"{text}. It must lie beside the config, be on PYTHONPATH, or be installed"
    places = [
        f"line {number} of {frame.f_code.co_filename}"
        for frame, number in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == module
    ]
    return f"{text}, at {places[-1]}" if places else text
