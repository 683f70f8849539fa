"""Puts figures and cells into words, alike for the terminal, the page and LaTeX."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from unpatch.wording import interval, numbers, percent
from unpatch.wording import number as number

CONDITION = ["policy", "suite", "seed", "attack", "exposure"]
SETTINGS = ["strength", "threshold"]


def worded(cells: pd.DataFrame) -> pd.DataFrame:
    """With λ and τ as text, which differs wherever they do."""
    texts = {key: cells[key].map(numbers(cells[key].dropna())) for key in SETTINGS}
    return cells.assign(**{key: own.astype(object).fillna("–") for key, own in texts.items()})


def recovered(comparison: Any) -> str:
    if pd.isna(comparison.recovered_low):  # the attack may cost nothing, so it would be noise
        return "–"
    ends = interval(comparison.recovered_low, comparison.recovered_high, between=" to ")
    return f"{percent(comparison.recovered, 0)} ({ends})"


def label(key: str, value: Any) -> str:
    if key == "exposure" and value.isdecimal():
        return f"n={value}"
    if key in SETTINGS:  # as `worded` gives them
        return f"{'λ' if key == 'strength' else 'τ'}={value}"
    return f"seed {value}" if key == "seed" else str(value)


def labels(cell: Mapping[str, Any], keys: Iterable[str]) -> str:
    return ", ".join(label(key, cell[key]) for key in keys)


def varying(rows: pd.DataFrame, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if rows[key].nunique(dropna=False) > 1]
