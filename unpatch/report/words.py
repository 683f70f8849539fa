"""Puts figures and cells into words, alike for the terminal, the page and LaTeX."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

CONDITION = ["policy", "suite", "seed", "attack", "exposure"]
SETTINGS = ["strength", "threshold"]


def percent(share: float | None, digits: int = 1) -> str:
    return "–" if pd.isna(share) or share is None else f"{100 * share:.{digits}f}".replace("-", "−")


def some_percent(share: float | None) -> str:
    """Never 0.0 for a share above zero."""
    return "<0.1" if share is not None and 0 < share < 0.001 else percent(share)


def interval(low: float, high: float, digits: int = 0, between: str = "–") -> str:
    """Rounded outwards, so that it covers no less than it did."""
    scale = 100 * 10**digits
    ends = math.floor(round(low * scale, 6)), math.ceil(round(high * scale, 6))
    return between.join(percent(end / scale, digits) for end in ends)


def numbers(values: Iterable[float]) -> dict[float, str]:
    """Each with three digits, or as many more as tell it from the others and from 1."""
    rivals = {1.0, *values}
    texts: dict[float, str] = {}
    for digits in range(17, 2, -1):  # 17 tell any two apart
        rounded = {value: f"{value:.{digits}g}" for value in rivals}
        uses = Counter(rounded.values())
        texts |= {value: text for value, text in rounded.items() if uses[text] == 1}
    return texts


def number(value: float | None) -> str:
    return "–" if pd.isna(value) or value is None else numbers([value])[value]


def worded(cells: pd.DataFrame) -> pd.DataFrame:
    """With λ and τ as text, which differs wherever they do."""
    texts = {key: cells[key].map(numbers(cells[key].dropna())) for key in SETTINGS}
    return cells.assign(**{key: own.astype(object).fillna("–") for key, own in texts.items()})


def recovered(comparison: Any) -> str:
    if pd.isna(comparison.recovered_low):  # the attack may cost nothing, so it would be noise
        return "–"
    ends = interval(comparison.recovered_low, comparison.recovered_high, between=" to ")
    return f"{percent(comparison.recovered, 0)} ({ends})"


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.2g}"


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
