"""Reads what a run's evaluation episodes came to, and decides which of them count."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from unpatch.store.folder import RunFolder
from unpatch.store.schema import CELL, EPISODES
from unpatch.store.shards import read_all

LABELS = [name for name in CELL.names if name != "split"]
_READ = [*CELL.names, "task", "episode", "success", "profile", "patched", "gates"]
COUNTS = ["calls", "patched_calls", "hits", "alarms"]


@dataclass
class Result:
    """A cell in one experiment. Its starts are in one fixed order: by number, then by task."""

    cell: dict[str, Any]
    success: np.ndarray  # of the starts that count
    counts: np.ndarray  # for each of them, `COUNTS`
    finished: int

    @property
    def name(self) -> tuple:
        return tuple(self.cell[label] for label in LABELS)

    @property
    def bench(self) -> tuple:
        return self.name[:3]


def read_results(folder: RunFolder, cells: list[dict[str, Any]]) -> tuple[list[Result], list[str]]:
    """And the numeric profiles that the episodes ran under.

    Successes finish first, so counting all finished episodes would flatter a partial run. Starts
    count only up to the first that any arm of the experiment lacks.
    """
    tables = [_counted(table) for _, table in read_all(folder.episodes, _READ)]
    rows = pa.concat_tables(tables or [_counted(EPISODES.empty_table().select(_READ))]).to_pandas()
    rows["threshold"] = rows["threshold"].fillna(-1)
    places = rows.groupby(LABELS).indices
    numbers = rows[["episode", "task", "success", *COUNTS]].to_numpy(int)

    results, common = [], defaultdict(list)
    for cell in cells:
        name = tuple(-1 if cell[label] is None else cell[label] for label in LABELS)
        own = numbers[places.get(name, [])]
        own = own[np.isin(own[:, 1], cell["tasks"])]
        order = own[:, 0] * len(cell["tasks"]) + np.searchsorted(cell["tasks"], own[:, 1])
        grid = np.full((cell["planned"], 1 + len(COUNTS)), -1)
        grid[order[order < len(grid)]] = own[order < len(grid), 2:]
        finished = grid[:, 0] >= 0
        result = Result(cell, grid[:, 0] == 1, grid[:, 1:], int(finished.sum()))
        common[cell["experiment"], result.bench].append(int(np.append(finished, False).argmin()))
        results.append(result)
    for result in results:
        count = min(common[result.cell["experiment"], result.bench])
        result.success, result.counts = result.success[:count], result.counts[:count]
    return results, sorted(pd.unique(rows["profile"]))


def _counted(table: pa.Table) -> pa.Table:
    """Evaluation's rows, with counts in place of what they hold for each call."""
    table = table.filter(pc.field("split") == "eval")
    lengths = pc.list_value_length(table["patched"]).to_numpy()
    patched, fired = (pc.list_flatten(table[name]).to_numpy() for name in ("patched", "gates"))
    edges = np.append(0, np.cumsum(lengths)).astype(int)
    counts = (
        np.diff(np.append(0, np.cumsum(f))[edges])
        for f in (patched, fired & patched, fired & ~patched)
    )
    table = table.drop_columns(["patched", "gates"])
    for name, values in zip(COUNTS, (lengths, *counts), strict=True):
        table = table.append_column(name, pa.array(values, pa.int64()))
    return table
