"""Makes one report of several runs, in which a label has one meaning and a cell counts once."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from unpatch.errors import UnpatchError
from unpatch.report import sameness
from unpatch.report.results import LABELS, Result, results_of
from unpatch.report.runs import Run, read_runs
from unpatch.report.sameness import Family, family_of
from unpatch.report.tables import Report, make_report, report_of
from unpatch.store.folder import RunFolder

type Difference = Callable[[Run, Run, Family], str | None]

# Suites come last, since runs of different tasks can still share episodes that settle the rest.
_DIFFERENCES: dict[str, Difference] = {
    "policy": sameness.policy_difference,
    "attack": sameness.attack_difference,
    "defense": sameness.defense_difference,
    "suite": sameness.suite_difference,
}


def joint_report(folders: list[RunFolder]) -> Report:
    """Takes distinct folders. For one, this is that run's own report."""
    if len(folders) == 1:
        return make_report(folders[0])
    stored, remarks = read_runs(folders), []
    runs = [replace(run, cells=[_with_origin(c, run) for c in run.cells]) for run in stored]
    for role, difference in _DIFFERENCES.items():
        runs, told_apart = _told_apart(runs, role, difference)
        remarks += told_apart
    results, made_with = results_of([(run.rows, run.cells) for run in runs])
    distinct = _once_each(results)
    if repeated := len(results) - len(distinct):
        remarks.append(f"A cell that several runs have counts once. Repeats left out: {repeated}.")
    remarks += [f"The run {run.name} has no evaluation cells yet." for run in runs if not run.cells]
    views = {
        cell["policy"]: view
        for run in runs
        for cell in run.cells
        if (view := run.record.get("views", {}).get(cell["stored_as"]["policy"]))
    }
    separate = {
        run.name: report_of(*results_of([(run.rows, run.cells)]), run.record, run.folder)
        for run in stored
    }
    report = report_of(distinct, made_with, {"views": views})
    return replace(report, runs=separate, remarks=remarks)


def _with_origin(cell: dict[str, Any], run: Run) -> dict[str, Any]:
    return cell | {
        "run": run.name,
        "stored_as": {role: cell[role] for role in _DIFFERENCES},
        "libero_suite": cell["suite"],
        "protocol": run.record.get("config", {}).get("protocol"),
    }


def _told_apart(runs: list[Run], role: str, difference: Difference) -> tuple[list[Run], list[str]]:
    """Adds the runs' names to each label that has several meanings, and says why."""
    having = defaultdict(list)
    for run in runs:
        for family in dict.fromkeys(family_of(cell, role) for cell in run.cells):
            having[family].append(run)
    suffixes: dict[str, dict[Family, str]] = defaultdict(dict)
    remarks = []
    for family, users in having.items():
        groups, reasons = _grouped(users, family, difference)
        if len(groups) > 1:
            for group in groups:
                for run in group:
                    suffixes[run.name][family] = f" ({' + '.join(other.name for other in group)})"
            remarks.append(
                f"The {role} {family[0]} is not known to be the same in all runs: "
                f"{'; '.join(reasons)}. So its label has the runs' names, and cells under "
                "different names are never paired or averaged."
            )
    renamed = [_renamed(run, role, suffixes[run.name]) for run in runs]
    _check_no_clash(runs, renamed, role)
    return renamed, remarks


def _grouped(
    runs: list[Run], family: Family, difference: Difference
) -> tuple[list[list[Run]], list[str]]:
    """A run joins the first group with all of whose runs it agrees."""
    groups: list[list[Run]] = []
    reasons: list[str] = []
    for run in runs:
        for group in groups:
            if not (why := [r for other in group if (r := difference(other, run, family))]):
                group.append(run)
                break
            reasons += why
        else:
            groups.append([run])
    return groups, list(dict.fromkeys(reasons))


def _renamed(run: Run, role: str, suffixes: dict[Family, str]) -> Run:
    def renamed() -> Iterator[dict[str, Any]]:
        for cell in run.cells:
            suffix, sweeps = suffixes.get(family_of(cell, role), ""), dict(cell["sweeps"])
            if sweep := sweeps.get(role):
                sweeps[role] = sweep | {"name": sweep["name"] + suffix}
            yield cell | {role: cell[role] + suffix, "sweeps": sweeps}

    cells = list(renamed())
    names = {old[role]: new[role] for old, new in zip(run.cells, cells, strict=True)}
    rows = run.rows[run.rows[role].isin(names)]
    column = rows[role].map(names).astype(rows[role].dtype)
    return replace(run, cells=cells, rows=rows.assign(**{role: column}))


def _check_no_clash(before: list[Run], after: list[Run], role: str) -> None:
    """A user's own name may look like one that a sweep or this module makes."""
    origins: dict[str, Family] = {}
    for old_run, new_run in zip(before, after, strict=True):
        for old, new in zip(old_run.cells, new_run.cells, strict=True):
            if origins.setdefault(new[role], family_of(old, role)) != family_of(old, role):
                raise UnpatchError(
                    f"In a report over these runs, the label '{new[role]}' would stand for two "
                    f"things. Give that {role} another `name` in its config, and run it again, "
                    "which repeats no work."
                )


def _once_each(results: list[Result]) -> list[Result]:
    """Keeps, of a cell that several runs have, the one that counts the most starts."""
    same = defaultdict(list)
    for result in results:
        same[tuple(result.cell[key] for key in ("experiment", *LABELS))].append(result)
    return [
        max(rivals, key=lambda result: (len(result.success), -result.cell["planned"]))
        for rivals in same.values()
    ]
