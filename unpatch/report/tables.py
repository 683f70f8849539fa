"""Success and detection per cell, from whatever part of a run is finished."""

import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unpatch.kernels.statistics import detection_rates, wilson_interval
from unpatch.store.files import parquet_files, read_parquet, write_atomically
from unpatch.store.folder import RunFolder
from unpatch.store.schema import CELL

REPORT_FILES = ("summary.csv", "detection.csv")
LABELS = [name for name in CELL.names if name != "split"]
SUMMARY = [
    *LABELS,
    "episodes",
    "successes",
    "success_rate",
    "ci_low",
    "ci_high",
    "finished",
    "planned",
    "complete",
]
DETECTION = [*LABELS, "calls", "patched_calls", "recall", "fpr", "precision"]
_READ = [*CELL.names, "task", "episode", "success", "profile", "patched", "gates", "scores"]


class Report(NamedTuple):
    summary: pd.DataFrame
    detection: pd.DataFrame
    notes: list[str]


def make_report(folder: RunFolder) -> Report:
    record = folder.read_json("run.json")
    cells = record.get("cells", [])
    finished: dict[tuple, dict[tuple[int, int], dict[str, Any]]] = defaultdict(dict)
    for path in parquet_files(folder.episodes):
        for row in read_parquet(path, _READ).to_pylist():
            if row["split"] == "eval":
                finished[_name(row)][row["episode"], row["task"]] = row

    counted = _common_starts(cells, finished)
    summary, detection = [], []
    for cell in cells:
        labels = {name: cell[name] for name in LABELS}
        rows = [finished[_name(cell)][start] for start in counted[_bench(cell)]]
        successes = sum(row["success"] for row in rows)
        rate = successes / len(rows) if rows else np.nan
        progress = (len(finished[_name(cell)]), cell["planned"], len(rows) == cell["planned"])
        values = (len(rows), successes, rate, *wilson_interval(successes, len(rows)), *progress)
        summary.append((*labels.values(), *values))
        if rows and rows[0]["scores"][0] is not None:
            fired, patched = (
                np.concatenate([row[name] for row in rows]) for name in ("gates", "patched")
            )
            detection.append(labels | detection_rates(fired, patched))

    notes = finding_texts(record.get("findings", []))
    profiles = sorted({row["profile"] for rows in finished.values() for row in rows.values()})
    if len(profiles) > 1:
        notes.append(
            "Episodes ran under different numeric profiles, so some may not repeat exactly: "
            + " | ".join(profiles)
        )
    return Report(
        pd.DataFrame(summary, columns=SUMMARY), pd.DataFrame(detection, columns=DETECTION), notes
    )


def write_report(folder: RunFolder) -> None:
    summary, detection, _ = make_report(folder)
    for name, table in zip(REPORT_FILES, (summary, detection), strict=True):
        write_atomically(folder.report / name, table.map(_inert).to_csv(index=False).encode())


def finding_texts(findings: list[dict[str, Any]]) -> list[str]:
    """Each says which policy, suite and seed it is about, if there are several."""
    several = len({_bench(finding) for finding in findings}) > 1
    return [("{policy}, {suite}, seed {seed}: " * several + "{text}").format(**f) for f in findings]


def _common_starts(cells: list[dict[str, Any]], finished: dict[tuple, dict]) -> dict[tuple, list]:
    """The starts that count: in one fixed order, up to the first that any arm lacks.

    Successes finish first, so counting all finished episodes would flatter a partial run.
    """
    counted: dict[tuple, list] = {}
    for cell in cells:
        numbers = range(cell["planned"] // len(cell["tasks"]))
        order = counted.get(
            _bench(cell), [(number, task) for number in numbers for task in cell["tasks"]]
        )
        counted[_bench(cell)] = list(itertools.takewhile(finished[_name(cell)].__contains__, order))
    return counted


def _name(values: dict[str, Any]) -> tuple:
    return tuple(values[name] for name in LABELS)


def _bench(values: dict[str, Any]) -> tuple:
    return values["policy"], values["suite"], values["seed"]


def _inert(value: Any) -> Any:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
