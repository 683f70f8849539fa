"""Writes the sentences that lead the page."""

from typing import Any

import pandas as pd

from unpatch.kernels.paired import ALPHA
from unpatch.report.cells import CONDITION, condition_of, is_attacked, is_defended
from unpatch.report.results import LABELS
from unpatch.report.tables import Report
from unpatch.report.words import labels, varying, worded
from unpatch.wording import p_value, percent

MOST_LINES = 8


def answer(report: Report) -> tuple[str, list[str]]:
    """Returns one sentence, and a line for each of the attacks that cost most."""
    summary, cells = report.summary, [result.cell for result in report.results]
    if not summary["episodes"].any():
        return "No evaluation episode counts yet.", []
    tests = report.comparisons.assign(test=report.tests)
    # Small sweeps beside the main tables say little, and a cell may be in several experiments.
    tests = tests[2 * tests["pairs"] >= tests["pairs"].max()]
    tests = tests.sort_values("pairs", ascending=False, kind="stable").drop_duplicates(LABELS)
    where = varying(tests, CONDITION[:3])
    real = [is_defended(cell) and not cell["control"] for cell in cells]
    defended = tests.loc[[at for at in tests.index if real[at] and is_attacked(cells[at])]]
    attacked = tests[tests["against"] == "clean"].drop_duplicates("test")

    lines, names = [], worded(summary)
    for at in attacked.sort_values("difference", kind="stable").index[:MOST_LINES]:
        attack = attacked.loc[at]
        line = (
            f"{labels(cells[at], [*where, 'attack', 'exposure'])}: success goes from "
            f"{percent(attack['rate_against'])}% to {percent(attack['rate'])}%."
        )
        same = [n for n in defended.index if condition_of(cells[n]) == condition_of(cells[at])]
        if same:
            best = defended["difference"][same].idxmax()
            name = labels(
                names.loc[best], ["defense", *["strength"] * bool(cells[best]["strength"])]
            )
            line += f" {_best_defense(name, defended.loc[best], attack['pairs'])}"
        lines.append(line)
    return _lead(summary["success_rate"], attacked, defended.drop_duplicates("test")), lines


def _best_defense(name: str, test: Any, pairs: int) -> str:
    if test["difference"] <= 0:
        return "No defense helped."
    text = f"The best defense, {name}, has {percent(test['rate'])}%"
    if test["pairs"] != pairs:
        text += f" against {percent(test['rate_against'])}% on its {test['pairs']} starts"
    doubt = "" if test["p_holm"] < ALPHA else "not significant, "
    return f"{text} ({doubt}Holm's p: {p_value(test['p_holm'])})."


def _lead(rates: pd.Series, attacked: pd.DataFrame, defended: pd.DataFrame) -> str:
    if len(defended):
        clear = defended[defended["p_holm"] < ALPHA]["difference"]
        if clear.empty:
            return f"No defense changes success significantly, in {len(defended)} attacked cells."
        return (
            f"Under attack, a defense is significantly better than none in {(clear > 0).sum()} of "
            f"{len(defended)} cells, and worse in {(clear < 0).sum()}."
        )
    if len(attacked):
        hurt = ((attacked["p_holm"] < ALPHA) & (attacked["difference"] < 0)).sum()
        return f"A patch significantly lowers success in {hurt} of {len(attacked)} conditions."
    low, high = percent(rates.min()), percent(rates.max())
    return f"Success is {low}%." if low == high else f"Success is {low}% to {high}%."
