"""Shows tables on a terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from unpatch.report.tables import Report
from unpatch.report.words import CONDITION, number, p_value, percent, recovered, varying

_WIDE = 1000  # a line may wrap on the screen, but no figure is ever cut short


def show_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*headings, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False, width=_WIDE).print(table)


def show_report(report: Report) -> None:
    summary, tests = report.summary, {row.Index: row for row in report.comparisons.itertuples()}
    for name, rows in summary.groupby("experiment", sort=False):
        keys = [*varying(rows, CONDITION[:4]), "exposure", "defense"]
        shared = [f"{key} {rows[key].iloc[0]}" for key in CONDITION[:4] if key not in keys]
        subject = ", ".join([str(name)] * (len(rows) < len(summary)) + shared)
        show_table(
            f"Success: {subject}" if subject else "Success",
            [*keys, "λ", "τ", "episodes", "success %", "95% interval", "Holm's p", "recovered %"],
            (
                [*_named(r, keys), *_success(r), *_test(tests.get(r.Index))]
                for r in rows.itertuples()
            ),
        )
        if len(detection := report.detection[report.detection["experiment"] == name]):
            show_table(
                "Detection in %, over policy calls",
                [*keys, "λ", "τ", "recall", "FPR", "precision"],
                (
                    [*_named(row, keys), *map(percent, (row.recall, row.fpr, row.precision))]
                    for row in detection.itertuples()
                ),
            )
    for note in report.notes:
        print(note)


def _named(row: Any, keys: list[str]) -> list[str]:
    return [*(str(getattr(row, key)) for key in keys), number(row.strength), number(row.threshold)]


def _success(row: Any) -> list[str]:
    count = f"{row.successes}/{row.episodes}"
    count += "" if row.complete else f" (incomplete: of {row.planned})"
    return [count, percent(row.success_rate), f"{percent(row.ci_low)}–{percent(row.ci_high)}"]


def _test(comparison: Any) -> list[str]:
    return [p_value(comparison.p_holm), recovered(comparison)] if comparison else ["–", "–"]
