"""Hashes and seeds that depend on what a thing is, never on when or where it runs."""

import hashlib
import json
from typing import Any, Literal, get_args

# A split's place in this list is part of its layout seeds: add new ones at the end.
Split = Literal[
    "eval", "patch", "sae", "feature", "probe", "tune", "demonstration", "repair", "fit"
]
_SEEDS_PER_SPLIT = 2**27


def digest(*parts: Any) -> str:
    """Returns a hash of JSON-like values that is the same in every process."""
    return digest_of_json(json.dumps(parts, sort_keys=True))


def digest_of_json(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def derive_seed(*parts: Any) -> int:
    """Returns a 60-bit seed that depends only on these JSON-like values."""
    return int(digest(*parts)[:15], 16)


def layout_seed(split: Split, seed: int, suite: str, task: int, index: int) -> int:
    """Returns the seed that places the objects for episode `index` of a task.

    A split is the purpose of the episodes, such as evaluation or tuning. Each split has its own
    range of seeds, so no two can share a layout.
    """
    offset = (derive_seed("layout", seed, suite, task) + index) % _SEEDS_PER_SPLIT
    return get_args(Split).index(split) * _SEEDS_PER_SPLIT + offset
