"""Shows tables on a terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from unpatch.report.captions import setting
from unpatch.report.cells import CONDITION, SETTINGS
from unpatch.report.tables import Report
from unpatch.report.words import recovered, varying, worded
from unpatch.wording import interval, p_value, percent, some_percent

_WIDE = 1000  # a line may wrap on the screen, but no figure is ever cut short


def show_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*headings, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False, width=_WIDE).print(table)


def show_report(report: Report) -> None:
    summary = worded(report.summary)
    tests = {row.Index: row for row in report.comparisons.itertuples()}
    for name, rows in summary.groupby("experiment", sort=False):
        keys = [*varying(rows, CONDITION[:4]), "exposure", "defense"]
        names = {at: list(map(str, values)) for at, *values in rows[keys + SETTINGS].itertuples()}
        print(setting(report, rows))
        show_table(
            f"Success: {name}" if len(rows) < len(summary) else "Success",
            [*keys, "λ", "τ", "episodes", "success %", "95% interval", "Holm's p", "recovered %"],
            (
                [*names[r.Index], *_success(r), *_test(tests.get(r.Index))]
                for r in rows.itertuples()
            ),
        )
        if len(detection := report.detection[report.detection["experiment"] == name]):
            show_table(
                "Detection in %, over policy calls",
                [*keys, "λ", "τ", "recall", "FPR", "precision", "unjudged"],
                ([*names[row.Index], *_detected(row)] for row in detection.itertuples()),
            )
    for note in report.notes:
        print(note)


def _success(row: Any) -> list[str]:
    count = f"{row.successes}/{row.episodes}"
    count += "" if row.complete else f" (incomplete: of {row.planned})"
    count += "" if pd.isna(row.same_as_seed) else f" (same as seed {row.same_as_seed})"
    return [count, percent(row.success_rate), interval(row.ci_low, row.ci_high, digits=1)]


def _detected(row: Any) -> list[str]:
    return [*map(percent, (row.recall, row.fpr, row.precision)), some_percent(row.unjudged)]


def _test(comparison: Any) -> list[str]:
    return [p_value(comparison.p_holm), recovered(comparison)] if comparison else ["–", "–"]
