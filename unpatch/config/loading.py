"""Reads a config file and `key=value` overrides."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from unpatch.config.fields import folded
from unpatch.config.schema import Config
from unpatch.errors import UnpatchError

STARTER = Path(__file__).with_name("starter.yaml")
DEMO = Path(__file__).with_name("demo.yaml")
LARGEST_FILE = 2**20
MOST_VALUES = 100_000  # YAML's aliases let a small file stand for a huge one
_HUB_KEYS = ("checkpoint", "tokenizer")
_PATH_KEYS = ("file", "wrist_file", "frames", "from", "assets", *_HUB_KEYS)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")
_SECTIONS_WITH_SHORTHAND = ("policy", "attacks", "defenses")

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Paths in a file are relative to that file; all others to the working folder."""
    if isinstance(source, Mapping):
        values = _with_full_paths(source, Path.cwd())
    else:
        values = _with_full_paths(_read(Path(source)), Path(source).parent)
    for override in overrides:
        _apply(values, override)
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise UnpatchError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from error


def _read(path: Path) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise UnpatchError(f"Cannot read the config {path}: {error.strerror}.") from error
    if len(content) > LARGEST_FILE:
        raise UnpatchError(f"{path} is larger than 1 MiB, the limit for a config.")
    values = _parse(content, str(path))
    if not isinstance(values, dict | None):
        raise UnpatchError(f"{path} is not a config: it should hold `key: value` lines.")
    return values or {}


def _parse(text: bytes | str, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise UnpatchError(f"{origin}{place} is not valid YAML: {problem}") from error


def _with_full_paths(values: Any, folder: Path) -> Any:
    """A copy in which no two places share a value, so that an override changes only one."""
    budget = iter(range(MOST_VALUES))

    def copied(value: Any, key: Any, depth: int) -> Any:
        if next(budget, None) is None or depth > 20:
            raise UnpatchError(f"The config holds over {MOST_VALUES} values, or contains itself.")
        if isinstance(value, Mapping):
            return {name: copied(item, name, depth + 1) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [copied(item, None, depth + 1) for item in value]
        if folded(key) in _PATH_KEYS and isinstance(value, str | Path) and "://" not in str(value):
            path = (folder / os.path.expanduser(value)).absolute()  # noqa: PTH111 (never raises)
            on_hub = folded(key) in _HUB_KEYS and _HUB_NAME.fullmatch(str(value))
            return value if on_hub and not path.exists() else path
        return value

    return copied(values, None, 0)


def _apply(values: dict[str, Any], override: str) -> None:
    path, equals, text = override.partition("=")
    if not equals:
        raise UnpatchError(
            f"'{override}' is not an override. Write key=value, as in sae.steps=500."
        )
    *parents, last = (folded(name) for name in path.split("."))
    node: Any = values
    for name in parents:
        slot = _slot(node, name, override)
        child = node[slot] if isinstance(node, list) else node.get(slot)
        if isinstance(child, str) and (name in _SECTIONS_WITH_SHORTHAND or isinstance(node, list)):
            child = {"kind": child}
        node[slot] = child if isinstance(child, dict | list) else {}
        node = node[slot]
    value = _with_full_paths({last: _parse(text, f"The override '{override}'")}, Path.cwd())[last]
    node[_slot(node, last, override)] = value


def _slot(node: dict | list, name: str, override: str) -> Any:
    if isinstance(node, dict):
        return next((key for key in node if folded(str(key)) == name), name)
    if not (name.isdecimal() and int(name) < len(node)):
        raise UnpatchError(
            f"The override '{override}' reaches into a list: put an entry's number, "
            f"0 to {len(node) - 1}, before '{name}'."
        )
    return int(name)


def _explain(error: Any) -> str:
    place = ".".join(str(part) for part in error["loc"]) or "config"
    if error["type"] == "value_error":
        return f"{place}: {error['ctx']['error']}"
    return f"{place}: {error['msg']}, not {error['input']!r:.60}"
