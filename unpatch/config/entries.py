"""Turns the entries of `attacks` and `defenses` into methods, and methods back into entries.

An entry that gives a list for a numeric key is a sweep, and stands for one method for each value.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import (
    AfterValidator,
    BeforeValidator,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    ValidationInfo,
)

from unpatch.config.values import as_path
from unpatch.errors import UnpatchError
from unpatch.fields import LONGEST_LIST, folded, folded_keys, listed, without_repeats
from unpatch.methods import importer, keys
from unpatch.methods.method import Method
from unpatch.methods.registry import Registry


def entries_of(registry: Registry[Any]) -> Any:
    """The type of a config key that lists methods."""
    entry = Annotated[Any, PlainValidator(lambda value, info: _methods(registry, value, info))]
    return Annotated[
        tuple[entry, ...],
        BeforeValidator(listed),
        AfterValidator(_joined),
        PlainSerializer(_as_entries),
    ]


def with_paths(registry: Registry[Any], entries: Any, folder: Path, code: Sequence[Path]) -> Any:
    """Makes the entries' classes importable from the folders `code`, and their paths whole.

    An entry that is wrong in another way is left as it is, for the schema to explain.
    """
    if isinstance(entries, list):
        return [with_paths(registry, entry, folder, code) for entry in entries]
    try:
        kind, values = _split(registry, entries)
    except ValueError:
        return entries
    if isinstance(kind, str) and ":" in kind:
        importer.look_beside(kind.strip().partition(":")[0], code)
    with contextlib.suppress(ValueError):
        for name, field in registry.find(kind).config_keys().items():
            if keys.is_path(field.annotation) and values.get(folded(name)) is not None:
                written = next(key for key in entries if folded(key) == folded(name))
                takes_url = keys.takes_text(field.annotation)
                entries = entries | {written: as_path(entries[written], name, folder, takes_url)}
    return entries


def named[M: Method](methods: Sequence[M], name: str) -> list[M]:
    """The method with this label or, for the name of a sweep, each of its methods."""
    return [m for m in methods if name.casefold() in (m.label.casefold(), m.entry_name.casefold())]


def by_entry[M: Method](methods: Sequence[M]) -> list[list[M]]:
    return [list(same) for _, same in itertools.groupby(methods, lambda m: m.entry_name)]


def is_unavailable(method: Method) -> bool:
    return type(method).__module__ == __name__


def _split(registry: Registry[Any], entry: Any) -> tuple[Any, dict[str, Any]]:
    """An entry's kind, and its other keys."""
    if not isinstance(entry, dict):
        return entry, {}
    values = folded_keys(entry)
    implied = (kind for kind in registry.implied_by if values.get(kind) is not None)
    return values.pop("kind", next(implied, registry.default)), values


def _methods(registry: Registry[Any], entry: Any, info: ValidationInfo) -> list[Method]:
    kind, values = _split(registry, entry)
    try:
        cls = registry.find(kind)
    except ValueError as error:
        if not (info.context and isinstance(kind, str)):  # which only a saved config has
            raise
        cls = _unavailable(cast("Any", registry.base), kind, str(error))
        values = {key: value for key, value in values.items() if key in cls.known_keys()}
    if isinstance(kind, str) and ":" not in kind and not cls.is_built_in():
        values = {"name": folded(kind)} | values  # an installed package's name for it

    fields = {folded(name): field for name, field in cls.config_keys().items()}
    for key in sorted(values.keys() - fields.keys(), key=str):
        is_anothers = any(key in other.config_keys() for other in registry.built_in_classes())
        if is_anothers and values.pop(key) is not None:
            label = values.get("name") or cls.model_construct(**values).entry_name
            raise ValueError(f"'{key}' has no effect on the {cls.noun} '{label}'")

    swept = {
        key: _sweep(key, values[key])
        for key, field in fields.items()
        if isinstance(values.get(key), list) and keys.is_numeric(field.annotation)
    }
    if (count := math.prod(map(len, swept.values()))) > LONGEST_LIST:
        raise ValueError(f"the entry sweeps {count:,} settings, and the limit is {LONGEST_LIST}")
    names = [name for name in cls.config_keys() if folded(name) in swept]
    methods = (
        cls.model_validate(values | dict(zip(swept, setting, strict=True))).in_sweep_of(names)
        for setting in itertools.product(*swept.values())
    )
    return list({method.label: method for method in methods}.values())


def _sweep(key: str, values: list[Any]) -> list[Any]:
    if not values or None in values:
        raise ValueError(f"{key}: the list is empty, or has an entry without a value")
    return values


def _joined(entries: tuple[list[Method], ...]) -> tuple[Method, ...]:
    entries = without_repeats(entries)
    methods = tuple(method for entry in entries for method in entry)
    if len(methods) > LONGEST_LIST:
        raise ValueError(f"the sweeps come to {len(methods):,}, and the limit is {LONGEST_LIST}")
    names = [entry[0].entry_name for entry in entries] + [m.label for m in methods if m.swept]
    names = [name.casefold() for name in names]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two entries are called '{repeated[0]}'. Give each a name")
    return methods


def _as_entries(methods: Sequence[Method], info: SerializationInfo) -> list[dict[str, Any]]:
    entries = []
    for first, *others in by_entry(methods):
        entry = first.model_dump(
            mode=info.mode,
            exclude=first.unread_keys(),
            exclude_unset=info.exclude_unset,
            by_alias=info.by_alias,
        )
        swept = {
            key: list(dict.fromkeys(m.swept[key] for m in (first, *others))) for key in first.swept
        }
        entries.append({"kind": first.kind} | entry | swept)
    return entries


@functools.cache
def _unavailable(base: Any, kind: str, why: str) -> Any:
    """Stands for a user's class that a run was made with, and that cannot be imported now.

    The run's other methods stay usable. This one raises as soon as it is needed.
    """

    def refuse(*_: Any) -> Any:
        raise UnpatchError(f"The run's {base.noun} is not available: {why}.")

    members: dict[str, Any] = dict.fromkeys(
        ("loss", "pixels", "fit", "make", "stored_identity"), refuse
    )
    members |= {"__module__": __name__, "kind": kind}
    if "evasion_weights" in vars(base):
        members |= {"evasion_weights": (1.0,), "fits_on_patch": True}
    name = kind.rpartition(":")[2]
    members["entry_name"] = property(lambda self: self.name or name.rpartition(".")[2])
    return type(base)(name, (base,), members)
