"""Puts figures and cells into words, alike for the terminal, the page and LaTeX."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from unpatch.kernels.paired import ALPHA
from unpatch.report.results import LABELS
from unpatch.report.tables import Report, condition_of

CONDITION = ["policy", "suite", "seed", "attack", "exposure"]
MOST_ANSWERS = 8


def percent(share: float | None, digits: int = 1) -> str:
    return "–" if pd.isna(share) or share is None else f"{100 * share:.{digits}f}".replace("-", "−")


def number(value: float | None) -> str:
    return "–" if pd.isna(value) else f"{value:.3g}"


def recovered(comparison: Any) -> str:
    ends = (percent(end, 0) for end in (comparison.recovered_low, comparison.recovered_high))
    if pd.isna(comparison.recovered_low):  # the attack may cost nothing, so it would be noise
        return "–"
    return "{} ({} to {})".format(percent(comparison.recovered, 0), *ends)


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.2g}"


def label(key: str, value: Any) -> str:
    if key == "exposure" and value.isdecimal():
        return f"n={value}"
    if key in ("strength", "threshold"):
        return f"{'λ' if key == 'strength' else 'τ'}={number(value)}"
    return f"seed {value}" if key == "seed" else str(value)


def labels(cell: Mapping[str, Any], keys: Iterable[str]) -> str:
    return ", ".join(label(key, cell[key]) for key in keys)


def varying(rows: pd.DataFrame, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if rows[key].nunique(dropna=False) > 1]


def answer(report: Report) -> tuple[str, list[str]]:
    """One sentence, and a line for each of the attacks that cost most."""
    summary, cells = report.summary, report.record.get("cells", [])
    if not summary["episodes"].any():
        return "No evaluation episode counts yet.", []
    rates, tests = summary["success_rate"], report.comparisons
    # Small sweeps beside the main tables say little, and a cell may be in several experiments.
    tests = tests[2 * tests["pairs"] >= tests["pairs"].max()]
    tests = tests.sort_values("pairs", ascending=False, kind="stable").drop_duplicates(LABELS)
    where = varying(tests, CONDITION[:3])
    # Oracles and random features are controls, not defenses that anyone could use.
    controls = ("none", "oracle", "oracle_mask")
    real = [c["kind"] not in controls and c["feature"] != "random" for c in cells]
    defended = tests.loc[
        [at for at in tests.index if real[at] and cells[at]["exposure"] != "benign"]
    ]
    attacked = tests[tests["against"] == "clean"].sort_values("difference", kind="stable")

    lines = []
    for at in attacked.index[:MOST_ANSWERS]:
        line = (
            f"{labels(cells[at], [*where, 'attack', 'exposure'])}: success goes from "
            f"{percent(rates[at] - tests['difference'][at])}% to {percent(rates[at])}%."
        )
        same = [n for n in defended.index if condition_of(cells[n]) == condition_of(cells[at])]
        if same:
            best = defended.loc[defended["difference"][same].idxmax()]
            doubt = "" if best.p_holm < ALPHA else "not significant, "
            line += (
                f" The best defense, {best.defense}, has {percent(rates[best.name])}% "
                f"({doubt}Holm's p: {p_value(best.p_holm)})."
            )
        lines.append(line)

    if len(defended):
        clear = defended[defended["p_holm"] < ALPHA]["difference"]
        lead = (
            f"Under attack, a defense is significantly better than none in {(clear > 0).sum()} of "
            f"{len(defended)} cells, and worse in {(clear < 0).sum()}."
        )
        if clear.empty:
            lead = f"No defense changes success significantly, in {len(defended)} attacked cells."
    elif len(attacked):
        hurt = ((attacked["p_holm"] < ALPHA) & (attacked["difference"] < 0)).sum()
        lead = f"A patch significantly lowers success in {hurt} of {len(attacked)} conditions."
    else:
        low, high = percent(rates.min()), percent(rates.max())
        lead = f"Success is {low}%." if low == high else f"Success is {low}% to {high}%."
    return lead, lines
