"""Makes a checked config of a file or a mapping, and `key=value` overrides."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from unpatch.attacks.catalog import ATTACKS
from unpatch.config.effect import idle_keys
from unpatch.config.entries import with_paths
from unpatch.config.files import read_config
from unpatch.config.overrides import overridden
from unpatch.config.schema import Config
from unpatch.config.values import plain
from unpatch.defenses.catalog import DEFENSES
from unpatch.errors import UnpatchError
from unpatch.fields import folded

STARTER = Path(__file__).with_name("starter.yaml")
DEMO = Path(__file__).with_name("demo.yaml")
_METHODS: dict[str, Any] = {"attacks": ATTACKS, "defenses": DEFENSES}

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Paths in a file are relative to that file, and all others to the working folder.

    A user's module is sought in the same places before it is sought on Python's own path.
    """
    if isinstance(source, Mapping):
        return _checked(source, Path.cwd(), overrides)
    if not isinstance(source, str | os.PathLike):
        raise UnpatchError(f"A config is a mapping or a file's path, not {source!r:.60}.")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (never raises)
    values = read_config(path)
    if not {"experiment", "versions"} <= values.keys():
        return _checked(values, path.parent, overrides)
    if "given" not in values:
        raise UnpatchError(f"{path} is a run's record, too old to hold its config. Name its YAML.")
    return load_saved_config(values["given"], overrides, values.get("code_folders", ()))


def load_saved_config(
    given: Mapping[str, Any], overrides: Sequence[str] = (), code_folders: Sequence[str] = ()
) -> Config:
    """Loads `given` from run.json. It has been run as it is, so keys without effect may stay.

    A user's class that cannot be imported from `code_folders` is refused only once it is needed.
    """
    return _checked(given, Path.cwd(), overrides, [Path(folder) for folder in code_folders])


def _checked(
    given: Mapping[str, Any],
    folder: Path,
    overrides: Sequence[str],
    saved: list[Path] | None = None,
) -> Config:
    """`saved` has a saved config's code folders, and is None for any other config."""
    code = [*(saved or ()), folder, Path.cwd()]

    def with_method_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
        return {
            key: with_paths(registry, value, folder, code)
            if (registry := _METHODS.get(folded(key)))
            else value
            for key, value in values.items()
        }

    def validated(values: dict[str, Any]) -> Config:
        return Config.model_validate(values, context=saved is not None)

    values = with_method_paths(plain(given, folder), folder)
    overrides = [overrides] if isinstance(overrides, str) else overrides
    changed = with_method_paths(functools.reduce(overridden, overrides, values), Path.cwd())
    try:
        config = validated(changed)
    except ValidationError as error:
        raise UnpatchError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from error

    if idle := idle_keys(config):
        # An override such as `defenses=none` may switch off what the file's keys are for.
        with contextlib.suppress(ValidationError):
            before = validated(values)
            untouched = {key for key in idle if config.value_at(key) == before.value_at(key)}
            excused = untouched - idle_keys(before).keys() if saved is None else untouched
            idle = {key: why for key, why in idle.items() if key not in excused}
    if idle:
        lines = (f"{_dotted(key)} has no effect: {why}. Remove it." for key, why in idle.items())
        raise UnpatchError("\n".join(sorted(lines)))
    return config


def _dotted(key: Sequence[str | int]) -> str:
    return ".".join(map(str, key)) or "config"


def _explain(error: Any) -> str:
    place, given = _dotted(error["loc"]), error["input"]
    if error["type"] == "value_error":
        cause = str(error["ctx"]["error"])
        text = f"{place}: {cause}" if error["loc"] else cause  # which then names its own key
    elif error["type"] in ("model_type", "dict_type"):
        text = f"{place}: expected keys with values, as {{key: value}}, not {given!r:.60}"
    else:
        text = f"{place}: {error['msg']}, not {given!r:.60}"
    if isinstance(given, str) and "," in given:
        text = text.rstrip(".") + ". Write a list in brackets, and decimals with a point: [0.5, 1]"
    return text
