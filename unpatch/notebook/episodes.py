"""Reads the rows of `episodes/` that match some filters."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from unpatch.flows.contents import RunContents
from unpatch.notebook.names import unknown
from unpatch.store.schema import CELL, EPISODES, START
from unpatch.store.shards import read_all

LABELS = [*CELL.names, *START.names]
# A value that no row has is most likely a slip in a label. In an outcome it is a fair question.
_OUTCOMES = ["success", "reason", "key"]


def read_episodes(
    contents: RunContents, filters: Mapping[str, Any], columns: Sequence[str]
) -> pd.DataFrame:
    """Returns the rows that pass every filter, in the order of their labels.

    Args:
        contents: The run.
        filters: For each column, a value or a list of values.
        columns: The columns to return besides the labels.
    """
    for name in columns:
        if name not in EPISODES.names:
            raise unknown("column", name, EPISODES.names)
    wanted = {name: _values(name, given) for name, given in filters.items()}
    _check(contents, wanted)
    matches = pc.scalar(True)
    for name, values in wanted.items():
        matches &= pc.field(name).isin(pa.array(values, EPISODES.field(name).type))
    returned = list(dict.fromkeys([*LABELS, *columns]))
    read = list(dict.fromkeys([*returned, *wanted]))
    tables = [table.filter(matches) for _, table in read_all(contents.folder.episodes, read)]
    rows = pa.concat_tables(tables or [EPISODES.empty_table()]).select(returned).to_pandas()
    return rows.sort_values(LABELS, ignore_index=True)


def _values(name: str, given: Any) -> list[Any]:
    if name not in (filterable := LABELS + _OUTCOMES):
        raise unknown("filter", name, filterable)
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    values = [v.item() if isinstance(v, np.generic) else v for v in (given if is_many else [given])]
    if name == "exposure":  # a config gives it as a number, and the column holds text
        return [str(value) for value in values]
    return [None if pd.isna(value) else value for value in values]


def _check(contents: RunContents, wanted: Mapping[str, list[Any]]) -> None:
    """Refuses a label that neither a row has, nor a cell that is yet to run."""
    record = contents.record
    known: dict[str, set[Any]] = {name: set() for name in wanted if name in LABELS}
    for _, table in read_all(contents.folder.episodes, list(known)) if known else ():
        for name, values in known.items():
            values.update(table[name].unique().to_pylist())
    planned = {"split": ["eval"], "policy": contents.policies}
    planned |= {name: record["config"][name] for name in ("suite", "seed")}
    for name, values in known.items():
        values.update(planned.get(name, ()))
        for cell in record.get("cells", ()):
            values.update(cell["tasks"] if name == "task" else [cell[name]] if name in cell else ())
        for value in wanted[name]:
            if value not in values:
                raise unknown(name, value, sorted(values, key=lambda v: (v is not None, v)))
