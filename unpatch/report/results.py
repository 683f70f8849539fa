"""Reads what a run's evaluation episodes came to, and decides which of them count."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from unpatch.report.repeats import action_digests, edges_of, merged
from unpatch.store.folder import RunFolder
from unpatch.store.schema import CELL, EPISODES, START
from unpatch.store.shards import read_all

LABELS = [name for name in CELL.names if name != "split"]
LABELS_BUT_SEED = [name for name in LABELS if name != "seed"]
# Rows of formats 1 and 2 have no verdicts, so `verdicts` may be fewer than `calls`.
COUNTS = ["calls", "patched_calls", "hits", "alarms", "verdicts", "unjudged_calls"]
_FLAGS = ["patched", "gates", "unjudged"]
_MADE_WITH = ["profile", "mujoco"]
_READ = [*CELL.names, *START.names, "key", "success", *_MADE_WITH, *_FLAGS]
_NO_THRESHOLD = -1  # grouping would drop rows that have NaN


@dataclass
class Result:
    """A cell in one experiment. Its starts are in one fixed order: by number, then by task."""

    cell: dict[str, Any]
    success: np.ndarray  # of the starts that count
    episodes: np.ndarray  # for each of them, a number that identical episodes share
    counts: np.ndarray  # for each of them, `COUNTS`
    finished: int

    @property
    def setup(self) -> tuple:
        return self.cell["policy"], self.cell["suite"], self.cell["seed"]

    @property
    def totals(self) -> dict[str, int]:
        return dict(zip(COUNTS, self.counts.sum(0).tolist(), strict=True))


def read_results(
    folder: RunFolder, cells: list[dict[str, Any]]
) -> tuple[list[Result], dict[str, list[str]]]:
    """Returns each cell's result, and each `profile` and `mujoco` that the episodes have."""
    rows = read_rows(folder, several_seeds=len({cell["seed"] for cell in cells}) > 1)
    return results_of([(rows, cells)])


def read_rows(folder: RunFolder, several_seeds: bool) -> pd.DataFrame:
    """Reads evaluation's rows. Actions are most of a file, and only serve to compare seeds."""
    columns = _READ + ["actions"] * several_seeds
    tables = [_counted(table) for _, table in read_all(folder.episodes, columns)]
    empty = EPISODES.empty_table().select(columns)
    rows = pa.concat_tables(tables or [_counted(empty)]).to_pandas()
    return rows.assign(threshold=rows["threshold"].fillna(_NO_THRESHOLD))


def results_of(
    runs: list[tuple[pd.DataFrame, list[dict[str, Any]]]],
) -> tuple[list[Result], dict[str, list[str]]]:
    """Is `read_results` for the rows and cells of runs in which equal labels mean the same."""
    every_row = pd.concat([rows for rows, _ in runs])
    identities = pd.factorize(every_row["key"])[0]
    if "actions" in every_row and len(every_row):
        facts = [*LABELS_BUT_SEED, "task", "episode", "success", "actions", *COUNTS]
        identities = merged(identities, every_row[facts])
    by_run = np.split(identities, np.cumsum([len(rows) for rows, _ in runs])[:-1])
    results = [
        result
        for (rows, cells), identity in zip(runs, by_run, strict=True)
        for result in _of_one_run(rows.assign(identity=identity), cells)
    ]
    return results, {name: sorted(filter(None, every_row[name].unique())) for name in _MADE_WITH}


def _of_one_run(rows: pd.DataFrame, cells: list[dict[str, Any]]) -> list[Result]:
    """Counts starts only up to the first that any arm of the experiment lacks.

    Successes finish first, so counting all finished episodes would flatter a partial run.
    """
    places = rows.groupby(LABELS).indices
    numbers = rows[["episode", "task", "success", "identity", *COUNTS]].to_numpy(int)

    results, common = [], defaultdict(list)
    for cell in cells:
        name = tuple(_NO_THRESHOLD if cell[label] is None else cell[label] for label in LABELS)
        found = numbers[places.get(name, [])]
        found = found[np.isin(found[:, 1], cell["tasks"])]
        order = found[:, 0] * len(cell["tasks"]) + np.searchsorted(cell["tasks"], found[:, 1])
        grid = np.full((cell["planned"], 2 + len(COUNTS)), -1)
        grid[order[order < len(grid)]] = found[order < len(grid), 2:]
        finished = grid[:, 0] >= 0
        result = Result(cell, grid[:, 0] == 1, grid[:, 1], grid[:, 2:], int(finished.sum()))
        common[cell["experiment"], result.setup].append(int(np.append(finished, False).argmin()))
        results.append(result)
    for result in results:
        count = min(common[result.cell["experiment"], result.setup])
        result.success, result.episodes = result.success[:count], result.episodes[:count]
        result.counts = result.counts[:count]
    return results


def _counted(table: pa.Table) -> pa.Table:
    """Keeps evaluation's rows, with counts and a digest for what they hold for each step."""
    table = table.filter(pc.field("split") == "eval")
    patched, fired, unjudged = (pc.list_flatten(table[name]).to_numpy() for name in _FLAGS)
    calls, verdicts = edges_of(table["patched"]), edges_of(table["unjudged"])

    def per_row(flags: np.ndarray, edges: np.ndarray) -> np.ndarray:
        return np.diff(np.append(0, np.cumsum(flags))[edges])

    detection = (per_row(flags, calls) for flags in (patched, fired & patched, fired & ~patched))
    counts = (np.diff(calls), *detection, np.diff(verdicts), per_row(unjudged, verdicts))
    table = table.drop_columns(_FLAGS)
    for name, values in zip(COUNTS, counts, strict=True):
        table = table.append_column(name, pa.array(values, pa.int64()))
    if "actions" in table.column_names:
        digests = action_digests(table["actions"])
        table = table.drop_columns("actions").append_column("actions", digests)
    return table
