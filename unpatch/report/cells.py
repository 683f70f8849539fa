"""Says what a cell is compared with, and which of its settings are swept.

A cell is one policy, suite, seed, attack, exposure and defense with its settings.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

type Cell = Mapping[str, Any]

CONDITION = ["policy", "suite", "seed", "attack", "exposure"]
SETTINGS = ["strength", "threshold"]
ROLES = ("attack", "defense")


def is_defended(cell: Cell) -> bool:
    return cell["kind"] != "none"


def is_attacked(cell: Cell) -> bool:
    return cell["exposure"] != "benign"


def condition_of(cell: Cell, exposure: str | None = None) -> tuple:
    """Returns what a cell shares with its undefended twin. A benign cell has no attack in it."""
    exposure = exposure or cell["exposure"]
    attack = None if exposure == "benign" else cell["attack"]
    return cell["policy"], cell["suite"], cell["seed"], attack, exposure


def settings_of(cell: Cell) -> tuple[float, float | None]:
    """Returns λ and τ in a form that can be compared: a table has NaN where there is no τ."""
    return cell["strength"], None if pd.isna(cell["threshold"]) else cell["threshold"]


def has_settings(cell: Cell) -> bool:
    return settings_of(cell) != (0, None)


def sweep_of(cell: Cell, role: str) -> tuple[str, dict[str, float]]:
    """Returns the name of the cell's attack or defense, and the value of each swept key."""
    sweep = cell.get("sweeps", {}).get(role)
    return (sweep["name"], sweep["values"]) if sweep else (cell[role], {})


def swept_settings(cells: Sequence[Cell]) -> dict[tuple[str, str], list[str]]:
    """For each experiment and defense, lists which of λ and τ have several values side by side.

    A tuned setting is not swept: it differs only between conditions, or along with the other.
    """
    swept = {}
    for name, of_defense in grouped(cells, lambda c: (c["experiment"], c["defense"])).items():
        conditions = grouped(of_defense, lambda cell: tuple(cell[key] for key in CONDITION))
        pairs = [set(map(settings_of, group)) for group in conditions.values()]
        # A setting is swept if the other one alone does not tell the cells apart.
        strength = any(len({tau for _, tau in values}) < len(values) for values in pairs)
        threshold = any(len({lam for lam, _ in values}) < len(values) for values in pairs)
        strength |= not threshold and any(len(values) > 1 for values in pairs)
        swept[name] = ["strength"] * strength + ["threshold"] * threshold
    return swept


def grouped[K](cells: Iterable[Cell], key: Callable[[Cell], K]) -> dict[K, list[Cell]]:
    """Groups cells in the order in which their keys first appear."""
    groups = defaultdict(list)
    for cell in cells:
        groups[key(cell)].append(cell)
    return dict(groups)
