"""Reads what older formats hold as today's: `run.json`, and rows of episodes."""

from typing import Any

import pyarrow as pa

from unpatch.store.schema import OUTCOME

# What format 3's columns hold in older rows. Earlier releases ran on one MuJoCo only.
_NEW_COLUMNS = {"unjudged": None, "mujoco": "3.3.2"}
_UADAS_KEYS = ("dof", "updates", "batch", "updates_per_batch", "learning_rate", "warp", "anywhere")


def with_new_columns(episodes: pa.Table) -> pa.Table:
    for name, value in _NEW_COLUMNS.items():
        if name not in episodes.column_names:
            field = OUTCOME.field(name)
            episodes = episodes.append_column(field, pa.array([value] * len(episodes), field.type))
    return episodes


def sound_rows(episodes: pa.Table) -> pa.Table:
    """Earlier releases counted a short chunk of actions as a whole one, and ended too soon."""
    steps, calls = episodes["steps"].to_pylist(), episodes["call_steps"].to_pylist()
    sound = [done >= max(asked, default=0) for done, asked in zip(steps, calls, strict=True)]
    return episodes.filter(pa.array(sound, pa.bool_()))


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    if any("experiment" not in cell for cell in record.get("cells", ())):
        record = record | {"cells": [_cell_of_format_1(record, cell) for cell in record["cells"]]}
    if "cells" in record:
        record = record | {"cells": [_with_facts(cell) for cell in record["cells"]]}
    if "given" not in record and "attacks" in record.get("config", ()):
        record = record | {"given": _given_in_format_1(record["config"])}
    for attacks in record.get("config", {}).get("attacks", {}).values():
        for attack in attacks:
            if attack.get("file"):  # formats 1 and 2 gave it the default kind, `uada`
                attack["kind"] = "file"
    return record


def _with_facts(cell: dict[str, Any]) -> dict[str, Any]:
    """Adds what a defense now says of its cells. Earlier releases had a fixed list of kinds."""
    if {"control", "detects", "sweeps"} <= cell.keys():
        return cell
    kind = cell["kind"]
    if kind not in ("gated", "always", "oracle"):
        cell = {key: value for key, value in cell.items() if key != "feature"}
    facts: dict[str, Any] = {
        "control": kind in ("oracle", "oracle_mask") or cell.get("feature") == "random",
        "detects": kind == "repair" or (cell["threshold"] is not None and cell["strength"] > 0),
        "sweeps": {},
    }
    return cell | {key: value for key, value in facts.items() if key not in cell}


def _cell_of_format_1(record: dict[str, Any], cell: dict[str, Any]) -> dict[str, Any]:
    (defense,) = (
        entry
        for entry in record["config"]["defenses"]
        if (entry["name"] or entry["kind"]) == cell["defense"]
    )
    facts = {"kind": defense["kind"], "feature": defense["feature"], "published": None}
    return cell | facts | {"experiment": "main"}


def _given_in_format_1(config: dict[str, Any]) -> dict[str, Any]:
    """It kept the config only with every default, and a key that has no effect is refused."""

    def without(entry: dict[str, Any], *idle: str) -> dict[str, Any]:
        return {key: value for key, value in entry.items() if not (value is None or key in idle)}

    def attack(entry: dict[str, Any]) -> dict[str, Any]:
        if entry["kind"] == "uada" and not entry["file"]:
            return without(entry)
        return without(entry, *_UADAS_KEYS, "rollouts_per_task", "kind" if entry["file"] else "")

    def defense(entry: dict[str, Any]) -> dict[str, Any]:
        return without(entry, "feature" if entry["kind"] == "none" else "")

    return config | {
        "policy": [without(entry) for entry in config["policy"]],
        "attacks": [attack(entry) for entry in next(iter(config["attacks"].values()))],
        "defenses": [defense(entry) for entry in config["defenses"]],
    }
