"""Shows tables on a terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from unpatch.report.tables import Report

_WIDE = 1000  # a line may wrap on the screen, but no figure is ever cut short


def show_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*headings, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False, width=_WIDE).print(table)


def show_report(report: Report) -> None:
    summary, detection, notes = report
    if len(summary):
        # What all cells share goes in the title.
        shared = [
            name for name in ("policy", "suite", "seed", "attack") if summary[name].nunique() == 1
        ]
        labels = [
            n
            for n in ("policy", "suite", "seed", "attack", "exposure", "defense")
            if n not in shared
        ]
        subject = ", ".join(f"{name} {summary[name].iloc[0]}" for name in shared)

        def condition(row: Any) -> list[str]:
            return [
                *(str(getattr(row, name)) for name in labels),
                _number(row.strength),
                _number(row.threshold),
            ]

        show_table(
            f"Success: {subject}" if subject else "Success",
            [*labels, "λ", "τ", "episodes", "success", "95% interval"],
            ([*condition(row), *_success(row)] for row in summary.itertuples()),
        )
        if len(detection):
            show_table(
                "Detection, over policy calls",
                [*labels, "λ", "τ", "recall", "FPR", "precision"],
                (
                    [*condition(row), *map(_percent, (row.recall, row.fpr, row.precision))]
                    for row in detection.itertuples()
                ),
            )
    for note in notes:
        print(note)


def _success(row: Any) -> list[str]:
    count = f"{row.successes}/{row.episodes}" + (
        "" if row.complete else f" (incomplete: of {row.planned})"
    )
    return [count, _percent(row.success_rate), f"{100 * row.ci_low:.1f}–{100 * row.ci_high:.1f}"]


def _number(value: float | None) -> str:
    return "–" if pd.isna(value) else f"{value:.3g}"


def _percent(share: float) -> str:
    return "–" if pd.isna(share) else f"{share:.1%}"
