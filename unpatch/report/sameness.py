"""Decides whether a label means the same in two runs.

An episode's key is a digest of all that can change its result. So where two runs have the same
cell and start, their keys settle the matter. Elsewhere their records do. In doubt they differ,
which at worst costs a comparison.

Each function returns why the label differs, or None if it does not. Policies are settled first,
then attacks, then defenses, so that each can rely on the labels before it.
"""

import json
import re
from pathlib import PurePosixPath
from typing import Any

import pandas as pd

from unpatch.findings import PatchFinding, read_finding
from unpatch.report.cells import SETTINGS, Cell, has_settings, is_attacked, is_defended, sweep_of
from unpatch.report.results import LABELS
from unpatch.report.runs import Run

# A label, or all the labels of one sweep: its name, and the keys that it sweeps.
type Family = tuple[str, frozenset[str]]

_START = ["suite", "seed", "task", "episode"]
# The top-level keys of a config that no defense is fitted or tuned by.
_NOT_OF_DEFENSES = {
    *("policy", "suite", "tasks", "episodes_per_task", "seed", "protocol", "simulator", "renderer"),
    *("attacks", "exposures", "defenses", "experiments", "workers", "assets", "hung_after"),
}


def family_of(cell: Cell, role: str) -> Family:
    name, values = sweep_of(cell, role)
    return name, frozenset(values)


def policy_difference(first: Run, second: Run, family: Family) -> str | None:
    ours, theirs = (_rows(run, "policy", family) for run in (first, second))
    if _differ(ours, theirs, _START, "layout_seed", "init_state"):
        return "their starts differ"
    if _differ(ours, theirs, ["key"], "success"):
        return "the same episodes ended differently, as they can on other hardware"
    clean = (_undefended(first, ours), _undefended(second, theirs))
    ours_clean, theirs_clean = (rows[rows["exposure"] == "benign"] for rows in clean)
    if not _differ(ours_clean, theirs_clean, _START, "key"):
        if ours["key"].isin(theirs["key"]).any():
            return None
        loops = [_control_loop(run, family) for run in (first, second)]
        if None in loops:
            return "they share no episode, and one does not record its weights"
        if loops[0] == loops[1]:
            return None
    return "the weights, the rendering or the protocol differ"


def attack_difference(first: Run, second: Run, family: Family) -> str | None:
    cells = [list(filter(is_attacked, _cells(run, "attack", family))) for run in (first, second)]
    if not any(cells):
        return None
    ours, theirs = (_attacked(_rows(run, "attack", family)) for run in (first, second))
    on = ["policy", "attack", "exposure", *_START]
    if _differ(_undefended(first, ours), _undefended(second, theirs), on, "key"):
        return "the patches or their places differ"
    setup = ["policy", "suite", "seed", "attack"]
    shared = ours.loc[ours["key"].isin(theirs["key"]), setup].drop_duplicates()
    proved = set(shared.itertuples(index=False, name=None))
    our_cells, their_cells = ({tuple(c[key] for key in setup): c for c in some} for some in cells)
    # Where both have cells, one run's defense may be paired with the other's baseline.
    common = [name for name in our_cells if name in their_cells]
    for name in (name for name in common if name not in proved):
        patches = _patches(first, our_cells[name]), _patches(second, their_cells[name])
        if not all(patches):
            return "they share no episode, and one does not record its patch"
        if patches[0] != patches[1]:
            return "the patches or their places differ"
    if common or _attack_settings(first, family) == _attack_settings(second, family):
        return None
    return "the settings differ"


def defense_difference(first: Run, second: Run, family: Family) -> str | None:
    ours, theirs = (_rows(run, "defense", family) for run in (first, second))
    kinds = {cell["kind"] for run in (first, second) for cell in _cells(run, "defense", family)}
    if len(kinds) > 1:
        return "they are of different kinds"
    if _differ(ours, theirs, [*LABELS, "task", "episode"], "key"):
        return "the settings, the code or what was fitted differ"
    # A defense that is switched off has the undefended episode's key, which proves nothing.
    idle = pd.concat([_undefended(run, run.rows)["key"] for run in (first, second)])
    keys = _attacked(ours)["key"]
    if kinds == {"none"} or (keys.isin(theirs["key"]) & ~keys.isin(idle)).any():
        return None
    same = _defense_settings(first, family) == _defense_settings(second, family)
    return None if same else "the settings differ"


def suite_difference(first: Run, second: Run, family: Family) -> str | None:
    tasks = {tuple(c["tasks"]) for run in (first, second) for c in _cells(run, "suite", family)}
    return "the tasks differ" if len(tasks) > 1 else None


def _cells(run: Run, role: str, family: Family) -> list[Cell]:
    return [cell for cell in run.cells if family_of(cell, role) == family]


def _rows(run: Run, role: str, family: Family) -> pd.DataFrame:
    return run.rows[run.rows[role].isin({cell[role] for cell in _cells(run, role, family)})]


def _undefended(run: Run, rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["defense"].isin({c["defense"] for c in run.cells if not is_defended(c)})]


def _attacked(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["exposure"] != "benign"]


def _differ(ours: pd.DataFrame, theirs: pd.DataFrame, on: list[str], *columns: str) -> bool:
    """Tells whether two rows that agree on `on` differ in one of the columns."""
    left, right = (rows[[*on, *columns]].drop_duplicates() for rows in (ours, theirs))
    both = left.merge(right, on=on)
    return any((both[f"{name}_x"] != both[f"{name}_y"]).any() for name in columns)


def _control_loop(run: Run, family: Family) -> list[Any] | None:
    """Returns what a policy's episodes depend on. Formats 1 and 2 do not record all of it."""
    (label, _), record = family, run.record
    config = record.get("config", {})
    entry = _entry(config.get("policy", ()), label) or {}
    loop = [record.get(section, {}).get(label) for section in ("weights", "views")]
    loop += [entry.get("kind"), config.get("protocol"), config.get("simulator")]
    return None if None in loop else [*loop, entry.get("replan_every")]


def _patch_findings(run: Run, cell: Cell) -> list[PatchFinding]:
    stored = (f for f in run.record.get("findings", ()) if f["about"] == PatchFinding.about)
    wanted = cell["stored_as"]["policy"], cell["stored_as"]["suite"], cell["stored_as"]["attack"]
    return [
        finding
        for finding in map(read_finding, stored)
        if isinstance(finding, PatchFinding)
        and finding.digest
        and (finding.policy, finding.suite, finding.attack) == wanted
    ]


def _patches(run: Run, cell: Cell) -> set[tuple]:
    """Returns a cell's patch and corner. An experiment's own seeds use the config's patch."""
    found = _patch_findings(run, cell)
    found = [finding for finding in found if finding.seed == cell["seed"]] or found
    return {(finding.digest, finding.corner) for finding in found}


def _attack_settings(run: Run, family: Family) -> Any:
    settings = _given(run, "attacks", family)
    if isinstance(settings, dict) and settings.get("file"):
        # The path says nothing of the image that was there.
        cells = _cells(run, "attack", family)
        digests = {finding.digest for cell in cells for finding in _patch_findings(run, cell)}
        return settings | {"file": digests or settings["file"]}
    return settings


def _defense_settings(run: Run, family: Family) -> Any:
    """A defense that has a λ or a τ also depends on the keys for fitting and tuning."""
    cells, given = _cells(run, "defense", family), run.record.get("given", {})
    if not any(map(has_settings, cells)):
        return _given(run, "defenses", family)
    parts = [given.get("experiments", {}).get(cell["experiment"]) or {} for cell in cells]
    of_experiments = {json.dumps([part.get(key) for key in SETTINGS]) for part in parts}
    shared = {key: value for key, value in given.items() if key not in _NOT_OF_DEFENSES}
    return _given(run, "defenses", family), shared, of_experiments


def _given(run: Run, section: str, family: Family) -> Any:
    """Returns the config's entry without its swept keys, or the whole section if none matches.

    For a user's class, a digest of its code stands beside its keys.
    """
    name, swept = family
    entries = run.record.get("given", {}).get(section, [{"kind": name}])
    if not (entry := _entry(entries, name)):
        return entries
    settings = {key: value for key, value in entry.items() if key != "name" and key not in swept}
    code = run.record.get("own_methods", {}).get(section, {}).get(name)
    return settings | ({"kind": code} if code else {})


def _entry(entries: Any, label: str) -> dict[str, Any] | None:
    def label_of(entry: dict[str, Any]) -> str | None:
        kind = re.split("[:.]", entry.get("kind") or "")[-1]  # a user's class has its own name
        return entry.get("name") or PurePosixPath(entry.get("file") or "").stem or kind

    full = (entry if isinstance(entry, dict) else {"kind": entry} for entry in entries)
    return next((entry for entry in full if label_of(entry) == label), None)
