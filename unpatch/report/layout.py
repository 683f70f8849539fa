"""Lays an experiment's tables out as plain text, for the page and for LaTeX."""

from typing import Any

import pandas as pd

from unpatch.exhibits import Table
from unpatch.report.captions import setting
from unpatch.report.cells import CONDITION, SETTINGS
from unpatch.report.tables import Report
from unpatch.report.words import label, recovered, varying, worded
from unpatch.wording import interval, p_value, percent, some_percent

WIDEST = 6  # columns of figures, beyond which a table is turned if that helps


def experiment_tables(report: Report, name: str) -> list[Table]:
    """Returns the tables of success, paired tests, detection and tasks, in that order."""
    summary, comparisons, detection, tasks = (
        table[table["experiment"] == name]
        for table in (worded(report.summary), report.comparisons, report.detection, report.tasks)
    )
    keys = varying(summary, CONDITION) or ["exposure"]
    cells = summary.to_dict("index")

    def named(at: Any) -> list[str]:
        cell = cells[at]
        settings = ["–" if cell["strength"] == "0" else cell["strength"], cell["threshold"]]
        return [*(label(key, cell[key]) for key in keys), cell["defense"], *settings]

    names = [*keys, "defense", "λ", "τ"]
    tables = [
        _success(f"{name}: success in %", summary, report.significant, keys),
        Table(
            f"{name}: paired tests",
            [*names, "against", "won", "lost", "points", "p", "Holm's p", "recovered %"],
            [[*named(row.Index), *_test(row)] for row in comparisons.itertuples()],
            len(names) + 1,
            "Exact McNemar tests. Holm's correction is over the whole report, for defenses and for "
            "attacks apart. Where the attack costs something significantly, recovered is "
            "(defended − attacked) / (clean − attacked), with a 95% interval.",
        ),
        Table(
            f"{name}: detection in %, over policy calls",
            [*names, "recall", "FPR", "precision", "unjudged"],
            [[*named(row.Index), *_detected(report, row)] for row in detection.itertuples()],
            len(names),
            "A call that the defense could not judge is no detection. The paper's figure is in "
            "brackets, where the setting is the same.",
        ),
    ]
    columns = sorted(set(tasks["task"]))
    counts: dict[Any, dict[int, str]] = {at: {} for at in summary.index}
    for row in tasks.itertuples():
        counts[row.Index][row.task] = f"{row.successes}/{row.episodes}"
    rows = [
        [*named(at), *(by_task.get(task, "") for task in columns)] for at, by_task in counts.items()
    ]
    tables.append(Table(f"{name}: by task", [*names, *map(str, columns)], rows, len(names)))
    caption = setting(report, summary)
    return [t._replace(note=f"{caption} {t.note}".strip()) for t in tables if t.rows]


def _success(title: str, summary: pd.DataFrame, significant: set[int], keys: list[str]) -> Table:
    """Puts conditions down and defenses across, with λ and τ named where they are swept."""
    swept = {
        defense: [key for key in SETTINGS if (rows.groupby(keys)[key].nunique() > 1).any()]
        for defense, rows in summary.groupby("defense")
    }
    entries = {}
    for at, row in summary.to_dict("index").items():
        down = tuple(label(key, row[key]) for key in keys)
        across = tuple(label(key, row[key]) for key in ("defense", *swept[row["defense"]]))
        entries[down, across] = _entry(row, at in significant)
    downs, acrosses = (list(dict.fromkeys(names)) for names in zip(*entries, strict=True))
    sizes = "–".join(map(str, sorted({summary["planned"].min(), summary["planned"].max()})))
    note = f"{sizes} episodes a cell, with exact 95% intervals."
    note += " * differs from no defense (Holm's p < 0.05)." * bool(significant & set(summary.index))
    note += " The paper's figure is in brackets." * bool(summary["published"].notna().any())
    if (summary["unjudged"] > 0).any():
        note += " Unjudged is the share of policy calls that the defense could not judge."
    if len(acrosses) > max(WIDEST, len(downs)):
        rows = [[", ".join(a), *(entries.get((d, a), "") for d in downs)] for a in acrosses]
        return Table(title, ["defense", *map(", ".join, downs)], rows, 1, note)
    rows = [[*d, *(entries.get((d, a), "") for a in acrosses)] for d in downs]
    return Table(title, [*keys, *map(", ".join, acrosses)], rows, len(keys), note)


def _entry(row: Any, significant: bool) -> str:
    entry = f"{percent(row['success_rate'])}{'*' * significant}"
    entry += f" ({interval(row['ci_low'], row['ci_high'])})"
    entry += "" if pd.isna(row["published"]) else f" [{percent(row['published'])}]"
    entry += f" unjudged {some_percent(row['unjudged'])}%" if row["unjudged"] > 0 else ""
    entry += "" if pd.isna(row["same_as_seed"]) else f" same as seed {row['same_as_seed']}"
    return entry + (
        "" if row["complete"] else f" incomplete: {row['episodes']} of {row['planned']}"
    )


def _test(row: Any) -> list[str]:
    counts = (str(row.wins), str(row.losses), percent(row.difference))
    return [row.against, *counts, p_value(row.p), p_value(row.p_holm), recovered(row)]


def _detected(report: Report, row: Any) -> list[str]:
    published = report.results[row.Index].cell["published"] or {}
    rates = [
        percent(getattr(row, name), 2) + (f" [{published[name]}]" if name in published else "")
        for name in ("recall", "fpr", "precision")
    ]
    return [*rates, some_percent(row.unjudged)]
