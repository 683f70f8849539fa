"""Puts cells into words, in the same way for the terminal, the page and LaTeX."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from unpatch.report.cells import SETTINGS, Cell, sweep_of, swept_settings
from unpatch.wording import MISSING, interval, numbers, percent
from unpatch.wording import number as number

SYMBOLS = {"strength": "λ", "threshold": "τ"}


def worded(cells: pd.DataFrame) -> pd.DataFrame:
    """Returns the cells with λ and τ as text, which differs wherever the numbers do."""
    texts = {key: cells[key].map(numbers(cells[key].dropna())) for key in SETTINGS}
    return cells.assign(**{key: text.astype(object).fillna(MISSING) for key, text in texts.items()})


def defense_names(cells: Sequence[Cell], but: str | None = None) -> list[str]:
    """Names each cell's defense with its swept values, but not that of the column `but`."""
    swept = swept_settings(cells)
    texts = {key: numbers(c[key] for c in cells if pd.notna(c[key])) for key in SETTINGS}

    def name(cell: Cell) -> str:
        keys = (key for key in swept[cell["experiment"], cell["defense"]] if key != but)
        settings = (label(key, texts[key].get(cell[key], MISSING)) for key in keys)
        return ", ".join([method_name(cell, "defense", but), *settings])

    return [name(cell) for cell in cells]


def method_name(cell: Cell, role: str, but: str | None) -> str:
    """Returns the label of the cell's attack or defense, without the value of the column `but`."""
    name, values = sweep_of(cell, role)
    others = [f"{key}={value}" for key, value in values.items() if f"{role}_{key}" != but]
    return " ".join([name, *others]) if len(others) < len(values) else cell[role]


def recovered(comparison: Any) -> str:
    if pd.isna(comparison.recovered_low):  # the attack may cost nothing, so it would be noise
        return MISSING
    ends = interval(comparison.recovered_low, comparison.recovered_high, between=" to ")
    return f"{percent(comparison.recovered, 0)} ({ends})"


def label(key: str, value: Any) -> str:
    """Writes one of a cell's labels. λ and τ must be text already, as `worded` gives them."""
    if key == "exposure" and value.isdecimal():
        return f"n={value}"
    if key in SYMBOLS:
        return f"{SYMBOLS[key]}={value}"
    return f"seed {value}" if key == "seed" else str(value)


def labels(cell: Cell, keys: Iterable[str]) -> str:
    return ", ".join(label(key, cell[key]) for key in keys)


def varying(rows: pd.DataFrame, keys: Iterable[str]) -> list[str]:
    """Returns those of the columns that have more than one value."""
    return [key for key in keys if rows[key].nunique(dropna=False) > 1]
