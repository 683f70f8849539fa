"""Hashes and seeds that depend on what a thing is, never on when or where it runs."""

import hashlib
import json
from typing import Any, Literal, get_args

# A split's place in this list is part of its layout seeds: add new ones at the end.
Split = Literal["eval", "patch", "sae", "feature", "probe", "tune", "demonstration", "repair"]
_SEEDS_PER_SPLIT = 2**27


def digest(*parts: Any) -> str:
    """A name for JSON-like values that is the same in every process."""
    return digest_of_json(json.dumps(parts, sort_keys=True))


def digest_of_json(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def derive_seed(*parts: Any) -> int:
    return int(digest(*parts)[:15], 16)


def layout_seed(split: Split, seed: int, suite: str, task: int, index: int) -> int:
    """Each split owns a range of seeds, so no two splits can ever share a layout."""
    offset = (derive_seed("layout", seed, suite, task) + index) % _SEEDS_PER_SPLIT
    return get_args(Split).index(split) * _SEEDS_PER_SPLIT + offset
