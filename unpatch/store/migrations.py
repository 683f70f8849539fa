"""Brings an older run folder's `run.json` up to date. Its Parquet files have never changed."""

from typing import Any


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    if any("experiment" not in cell for cell in record.get("cells", ())):
        record = record | {"cells": [_cell_of_format_1(record, cell) for cell in record["cells"]]}
    return record


def _cell_of_format_1(record: dict[str, Any], cell: dict[str, Any]) -> dict[str, Any]:
    (defense,) = (
        entry
        for entry in record["config"]["defenses"]
        if (entry["name"] or entry["kind"]) == cell["defense"]
    )
    facts = {"kind": defense["kind"], "feature": defense["feature"], "published": None}
    return cell | facts | {"experiment": "main"}
