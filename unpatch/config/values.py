"""Turns what a file or a program gives into plain values, with whole paths."""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from unpatch.errors import UnpatchError
from unpatch.fields import folded
from unpatch.methods.method import Method

MOST_VALUES = 100_000  # YAML's aliases let a small file stand for a huge one
_HUB_KEYS = ("checkpoint", "tokenizer")
_PATH_KEYS = ("assets", *_HUB_KEYS)  # a method's are known by their type instead
# Users choose the names within these, and one may well be called `checkpoint`.
FREELY_NAMED = ("experiments", "attacks", "defenses")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")
URL = re.compile(r"\w+:/")  # a `Path` drops the second slash
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")


def plain(values: Any, folder: Path, key: str | None = None) -> Any:
    """A copy made of dicts, lists and Python's own numbers. Paths start from `folder`.

    `key` is the one that `values` are given for, unless they are a whole config.
    """
    budget = iter(range(MOST_VALUES))

    def copied(value: Any, key: Any, depth: int) -> Any:
        if next(budget, None) is None or depth > 20:
            raise UnpatchError(f"The config holds over {MOST_VALUES} values, or contains itself.")
        if hasattr(type(value), "tolist"):  # NumPy's, pandas's and torch's arrays and numbers
            value = value.tolist()
        if isinstance(value, Method):
            fields = type(value).model_fields
            given = {
                fields[name].alias or name: getattr(value, name) for name in value.model_fields_set
            }
            value = {"kind": type(value)} | given
        if key in _PATH_KEYS and value is not None:
            return as_path(value, key, folder, takes_url=key in _HUB_KEYS)
        if isinstance(value, Mapping):
            return {
                name: copied(item, key if key in FREELY_NAMED else folded(name), depth + 1)
                for name, item in value.items()
            }
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [copied(item, key, depth + 1) for item in value]
        return value

    return copied(values, folded(key), 0)


def as_path(value: Any, key: str, folder: Path, takes_url: bool) -> Path | str:
    """The whole path that the key's value means. A URL or a hub name stays a string."""
    if isinstance(value, list | tuple):
        raise UnpatchError(f"{key}: expected one path, not a list.")
    text = str(os.fspath(value)) if isinstance(value, str | os.PathLike) else ""
    if not text or "\0" in text:
        quotes = " One that looks like a number or a date needs quotes."
        advice = quotes if isinstance(value, int | float | date) else ""
        raise UnpatchError(f"{key}: expected a path, not {str(value)!r:.60}.{advice}")
    if not os.path.lexists(folder / text):  # a file's name may have a $ in it
        text = os.path.expandvars(text)
        if unset := _VARIABLE.search(text):
            raise UnpatchError(f"{key}: {value} needs the environment variable {unset[1]}. Set it.")
    if URL.match(text):
        if not takes_url:
            raise UnpatchError(f"{key}: expected a path on this machine, not a URL. Download it.")
        return text
    path = (folder / os.path.expanduser(text)).absolute()  # noqa: PTH111 (never raises)
    on_hub = key in _HUB_KEYS and isinstance(value, str) and _HUB_NAME.fullmatch(text)
    return text if on_hub and not os.path.lexists(path) else path
