"""Makes the table for a paper: defenses down, attacks across, by policy and suite."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from unpatch.exhibits import Table
from unpatch.report.captions import setting
from unpatch.report.cells import (
    CONDITION,
    ROLES,
    Cell,
    grouped,
    has_settings,
    is_attacked,
    is_defended,
    settings_of,
    swept_settings,
)
from unpatch.report.seeds import over_seeds, seed_groups, seeds_label
from unpatch.report.tables import Report
from unpatch.report.words import defense_names, labels
from unpatch.wording import MISSING, interval, percent, some_percent

AVERAGE = "average"


class Line(NamedTuple):
    """Names a row of the table."""

    policy: str
    suite: str
    seeds: tuple[int, ...]
    defense: str
    control: bool


class Entry(NamedTuple):
    rate: float
    complete: bool
    text: str


class MainTable(NamedTuple):
    columns: list[str]
    lines: dict[Line, dict[str, Entry]]
    note: str

    def as_text(self) -> Table:
        """Shows the policy, the suite and the seeds only where they vary. The note names them."""
        keys = [key for key in Line._fields[:3] if len({getattr(n, key) for n in self.lines}) > 1]
        rows = []
        for line, entries in self.lines.items():
            names = line._asdict() | {"seeds": ", ".join(map(str, line.seeds))}
            defense = line.defense + " (control)" * line.control
            texts = (entries[name].text if name in entries else MISSING for name in self.columns)
            rows.append([*(names[key] for key in keys), defense, *texts])
        headings = [*keys, "defense", *self.columns]
        return Table("Success in %", headings, rows, len(keys) + 1, self.note)

    def as_numbers(self) -> pd.DataFrame:
        """Has rates from 0 to 1. Its last column lists the row's entries that lack episodes."""
        rows = [
            line._asdict()
            | {"seeds": " ".join(map(str, line.seeds))}
            | {name: entry.rate for name, entry in entries.items()}
            | {"incomplete": "; ".join(name for name in entries if not entries[name].complete)}
            for line, entries in self.lines.items()
        ]
        return pd.DataFrame(rows, columns=[*Line._fields, *self.columns, "incomplete"])


def main_table(report: Report) -> MainTable:
    left_out = _small_sweeps(report.cells)
    cells = [c for c in report.cells if (c.get("run"), c["experiment"]) not in left_out]
    if not cells:
        return MainTable([], {}, "")
    cells = _with_columns(_with_rows(cells), report)
    columns = list(grouped(sorted(cells, key=is_attacked), lambda cell: cell["column"]))
    by_rank = sorted(cells, key=lambda cell: (is_defended(cell), cell["control"]))
    rows = list(grouped(by_rank, lambda cell: cell["row"]))
    # Several experiments may list a cell. The one that counts the most of its starts stands for it.
    places = grouped(cells, lambda c: (c["policy"], c["suite"], c["seed"], c["row"], c["column"]))
    cells = [max(same, key=lambda c: (c["episodes"], c["complete"])) for same in places.values()]

    lines: dict[Line, dict[str, Entry]] = {}
    for of_policy in grouped(cells, lambda cell: cell["policy"]).values():
        suites = grouped(of_policy, lambda cell: cell["suite"])
        by_suite = dict(line for of_suite in suites.values() for line in _lines(of_suite, rows))
        lines |= by_suite
        # Two runs' choices of tasks from one suite may overlap, and are no two suites.
        if len({cell.get("libero_suite", cell["suite"]) for cell in of_policy}) == len(suites) > 1:
            lines |= dict(_averages(by_suite, list(suites)))
    return MainTable(columns, lines, _note(report, cells, lines, {name for _, name in left_out}))


def _small_sweeps(cells: list[Cell]) -> set[tuple[str | None, str]]:
    """Finds the experiments that sweep a key on under half as many episodes as their run's largest.

    They would fill the table with rows that say little, and they have their curves.
    """
    swept, small = swept_settings(cells), set()
    for run, of_run in grouped(cells, lambda cell: cell.get("run")).items():
        most = max(cell["planned"] for cell in of_run)
        for name, part in grouped(of_run, lambda cell: cell["experiment"]).items():
            sweeps = any(
                swept[name, cell["defense"]] or any(map(cell["sweeps"].get, ROLES)) for cell in part
            )
            if sweeps and 2 * max(cell["planned"] for cell in part) < most:
                small.add((run, name))
    return small


def _with_rows(cells: list[Cell]) -> list[Cell]:
    """Names each cell's row. If experiments give a defense another λ or τ, each has its own row."""
    named: list[Cell] = [
        {**cell, "row": name} for cell, name in zip(cells, defense_names(cells), strict=True)
    ]
    disputed = set()
    for row, of_row in grouped(named, lambda cell: cell["row"]).items():
        experiments = grouped(of_row, lambda cell: cell["experiment"]).values()
        if any(_disagree(*pair) for pair in itertools.combinations(experiments, 2)):
            disputed.add(row)
    return [
        {**cell, "row": f"{cell['row']} (in {cell['experiment']})"}
        if cell["row"] in disputed
        else cell
        for cell in named
    ]


def _disagree(first: list[Cell], second: list[Cell]) -> bool:
    """Tells whether their settings differ in cells that would share an entry or be averaged."""

    def settings(cells: list[Cell], keys: list[str]) -> dict[tuple, set]:
        groups = grouped(cells, lambda cell: tuple(cell[key] for key in keys))
        return {name: set(map(settings_of, group)) for name, group in groups.items()}

    for keys in (CONDITION, ["policy", "attack", "exposure"]):
        ours, theirs = settings(first, keys), settings(second, keys)
        if any(ours[name].isdisjoint(theirs[name]) for name in ours.keys() & theirs.keys()):
            return True
    return False


def _with_columns(cells: list[Cell], report: Report) -> list[Cell]:
    defenses = grouped(filter(is_defended, cells), lambda cell: (cell["policy"], cell["row"]))
    by_attack = any(_clean_depends_on_attack(of_row, report) for of_row in defenses.values())

    def column(cell: Cell) -> str:
        if is_attacked(cell):
            return labels(cell, ["attack", "exposure"])
        return f"clean ({cell['attack']})" if by_attack else "clean"

    return [{**cell, "column": column(cell)} for cell in cells]


def _clean_depends_on_attack(cells: list[Cell], report: Report) -> bool:
    """A defense that is fitted or tuned to each attack has a clean success rate for each."""
    clean = [cell for cell in cells if not is_attacked(cell)]
    if not clean:
        return False
    setups = grouped(clean, lambda cell: (cell["suite"], cell["seed"])).values()
    for of_setup in setups:
        episodes = [report.results[cell["index"]].episodes for cell in of_setup]
        longest = max(episodes, key=len)
        if any(not np.array_equal(longest[: len(other)], other) for other in episodes):
            return True
    everywhere = set.intersection(*({cell["attack"] for cell in group} for group in setups))
    return not everywhere or any(has_settings(c) and c["attack"] not in everywhere for c in cells)


def _lines(cells: list[Cell], rows: list[str]) -> Iterator[tuple[Line, dict[str, Entry]]]:
    """Yields the rows for one policy and suite."""
    for seeds, block in seed_groups(cells, lambda cell: (cell["row"], cell["column"])).items():
        most, by_row = max(c["planned"] for c in block), grouped(block, lambda cell: cell["row"])
        for row in filter(by_row.__contains__, rows):
            first, columns = by_row[row][0], grouped(by_row[row], lambda cell: cell["column"])
            line = Line(first["policy"], first["suite"], seeds, row, first["control"])
            yield line, {name: _entry(of_seeds, most) for name, of_seeds in columns.items()}


def _entry(cells: list[Cell], most_planned: int) -> Entry:
    success, longest = over_seeds(cells), max(cells, key=lambda cell: cell["episodes"])
    text = percent(success.rate)
    if success.seeds == 1:
        text += f"{'*' * longest['significant']} ({interval(success.low, success.high)})"
    elif success.seeds:
        text += f" ({success.seeds} seeds: {interval(success.low, success.high)})"
    if unjudged := [cell["unjudged"] for cell in cells if cell["unjudged"] > 0]:
        text += f" unjudged {'up to ' * (success.seeds > 1)}{some_percent(max(unjudged))}%"
    if not success.complete:
        text += f" incomplete: {success.episodes} of {success.planned}"
    elif longest["planned"] < most_planned:
        text += f" on {longest['planned']} episodes"
    return Entry(success.rate, success.complete, text)


def _averages(
    lines: dict[Line, dict[str, Entry]], suites: list[str]
) -> Iterator[tuple[Line, dict[str, Entry]]]:
    """Yields the means of the entries that every suite has under the same seeds."""
    for line in (line for line in lines if line.suite == suites[0]):
        of_suites, means = [lines.get(line._replace(suite=suite), {}) for suite in suites], {}
        for column in lines[line]:
            if all(column in entries for entries in of_suites):
                rate = math.fsum(entries[column].rate for entries in of_suites) / len(suites)
                complete = all(entries[column].complete for entries in of_suites)
                text = percent(rate) + " incomplete" * (not complete)
                means[column] = Entry(rate, complete, text)
        if means:
            yield line._replace(suite=AVERAGE), means


def _note(
    report: Report, cells: list[Cell], lines: dict[Line, dict[str, Entry]], left_out: set[str]
) -> str:
    texts = " ".join(entry.text for entries in lines.values() for entry in entries.values())
    planned = [cell["planned"] for cell in cells]
    sizes = "–".join(map(str, sorted({min(planned), max(planned)})))
    note = setting(report, report.summary.loc[[cell["index"] for cell in cells]])
    note += f" {sizes} episodes a cell, with exact 95% intervals."
    if any(cell["exposure"].isdecimal() for cell in cells):
        note += " The patch is shown in n intervals of an episode."
    if several := [line.seeds for line in lines if len(line.seeds) > 1]:
        same_everywhere = len({line.seeds for line in lines}) == 1
        note += f" Over {seeds_label(several[0]) if same_everywhere else 'several seeds'}, an "
        note += "entry is the mean and the range. A seed that repeats another counts once."
    if "*" in texts:
        note += " * differs from no defense (Holm's p < 0.05)."
    if "unjudged" in texts:
        note += " Unjudged is the share of policy calls that the defense could not judge."
    if any(not is_attacked(cell) and cell["column"] != "clean" for cell in cells):
        note += " A clean column names the attack that the defenses were set up for."
    rows = grouped(cells, lambda cell: cell["row"]).values()
    if any(len(set(map(settings_of, of_row))) > 1 for of_row in rows):
        note += " Where a row does not name its strength λ or threshold τ, that may vary along it."
    if any(line.control for line in lines):
        note += " A control is for comparison, and is not a defense that anyone could use."
    if any(line.suite == AVERAGE for line in lines):
        note += " The average weighs suites equally, and is given where every suite has the cell."
    if left_out:
        note += f" Smaller sweeps are left out: {', '.join(sorted(left_out))}."
    return note
