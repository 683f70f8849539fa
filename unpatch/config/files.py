"""Reads a config file."""

import json
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from unpatch.config.values import URL
from unpatch.errors import UnpatchError

LARGEST_FILE = 2**20
_START = "`unpatch init` writes one to start from."
# Text copied from a web page has them. YAML would read a line that they indent as not indented.
_NO_BREAK_SPACE_AS_LAYOUT = re.compile(r"(?<![^\s:,-])\xa0")


def read_config(path: Path) -> dict[str, Any]:
    if URL.match(str(path)):
        raise UnpatchError("The config must be a file on this machine, not a URL. Download it.")
    if path.is_dir():
        record = path / "run.json"
        remedy = f"For that run's config, name {record}." if record.exists() else _START
        raise UnpatchError(f"{path} is a folder, and a config is a YAML file. {remedy}")
    if path.suffix.lower() in (".toml", ".py"):
        raise UnpatchError(f"{path} is not YAML or JSON, as a config must be. {_START}")
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise UnpatchError(f"Cannot read the config {path}: {error.strerror}.") from error
    if len(content) > LARGEST_FILE:
        raise UnpatchError(f"{path} is larger than 1 MiB, the limit for a config.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise UnpatchError(f"{path} is not text in UTF-8, as a config must be.") from error
    values = parse(text, str(path))
    if values is None:
        raise UnpatchError(f"{path} is empty: it sets no key. {_START}")
    if not isinstance(values, dict):
        raise UnpatchError(f"{path} is not a config: it should hold `key: value` lines.")
    return values


def parse(text: str, origin: str) -> Any:
    text = _NO_BREAK_SPACE_AS_LAYOUT.sub(" ", text)
    try:
        documents = [d for d in YAML(typ="safe", pure=True).load_all(text) if d is not None]
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise UnpatchError(f"{origin}{place} is not valid YAML: {problem}") from error
    if len(documents) > 1:
        raise UnpatchError(
            f"{origin} holds {len(documents)} YAML documents, parted by `---`. "
            "Give each a file of its own, or list them under `experiments`."
        )
    return documents[0] if documents else None
