"""Turns what a file or a program gives into plain values, with whole paths."""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from unpatch.errors import UnpatchError
from unpatch.fields import folded

MOST_VALUES = 100_000  # YAML's aliases let a small file stand for a huge one
_HUB_KEYS = ("checkpoint", "tokenizer")
_REMOTE_KEYS = ("from", *_HUB_KEYS)  # what reads them says which URLs it takes
_PATH_KEYS = ("file", "wrist_file", "frames", "assets", *_REMOTE_KEYS)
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
        if hasattr(value, "tolist"):  # NumPy's, pandas's and torch's arrays and numbers
            value = value.tolist()
        if key in _PATH_KEYS and value is not None:
            return _path(value, key, folder)
        if isinstance(value, Mapping):
            keyed = key != "experiments"  # an experiment may be called `frames`
            return {
                name: copied(item, keyed and folded(name), depth + 1)
                for name, item in value.items()
            }
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [copied(item, None, depth + 1) for item in value]
        return value

    return copied(values, folded(key), 0)


def _path(value: Any, key: str, folder: Path) -> Path | str:
    """A string, if it is a URL or a hub name."""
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
        if key not in _REMOTE_KEYS:
            raise UnpatchError(f"{key}: expected a path on this machine, not a URL. Download it.")
        return text
    path = (folder / os.path.expanduser(text)).absolute()  # noqa: PTH111 (never raises)
    on_hub = key in _HUB_KEYS and isinstance(value, str) and _HUB_NAME.fullmatch(text)
    return text if on_hub and not os.path.lexists(path) else path
