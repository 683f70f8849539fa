"""Turns outcomes into the tables that are stored."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from unpatch.episode import Outcome
from unpatch.store.schema import ACTIVATIONS, FRAMES, OUTCOME


def episodes_table(outcomes: Sequence[Outcome]) -> pa.Table:
    """Returns a table with one row for each outcome."""
    columns = {
        "steps": [len(outcome.actions) for outcome in outcomes],
        "exposed_calls": [sum(outcome.patched) for outcome in outcomes],
    }
    for field in OUTCOME:
        if field.name not in columns:
            values = [getattr(outcome, field.name) for outcome in outcomes]
            nested = pa.types.is_list(field.type) and pa.types.is_list(field.type.value_type)
            columns[field.name] = _matrices(values, field.type) if nested else values
    return pa.table(columns, OUTCOME)


def recording_tables(outcomes: Sequence[Outcome]) -> dict[str, pa.Table]:
    """Returns the tables of activations and of frames by name, leaving out an empty one."""
    activations = [
        call | {"layer": layer, "pooled": pooled}
        for call, layers in _calls(outcomes, "activations")
        for layer, pooled in enumerate(layers)
    ]
    frames = [call | {"pixels": pixels.tobytes()} for call, pixels in _calls(outcomes, "frames")]
    tables = (("activations", activations, ACTIVATIONS), ("frames", frames, FRAMES))
    return {kind: pa.Table.from_pylist(rows, schema) for kind, rows, schema in tables if rows}


def _matrices(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Packs matrices into a nested Arrow array.

    It makes no Python object for each row, which would be most of the driver's work.
    """
    matrices = [np.asarray(value) for value in values]
    heights = [len(matrix) for matrix in matrices]
    widths = np.repeat([matrix.shape[-1] for matrix in matrices], heights)
    array = pa.array(np.concatenate([m.ravel() for m in matrices]), kind.value_type.value_type)
    for lengths in (widths, heights):
        array = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), array)
    return array


def _calls(outcomes: Sequence[Outcome], kind: str) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yields the columns that identify each recorded policy call, with its recording."""
    for outcome in outcomes:
        for at, recorded in enumerate(getattr(outcome, kind)):
            call = {"step": outcome.call_steps[at], "patched": outcome.patched[at]}
            yield call | {"key": outcome.key, "proprio": outcome.proprio[at]}, recorded
