"""Draws success against each swept key of an attack or a defense, λ and τ among them."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from unpatch.exhibits import GREY, NO_DEFENSE, PERCENT_RANGE, Figure, value_axis
from unpatch.report.captions import setting
from unpatch.report.cells import (
    ROLES,
    SETTINGS,
    Cell,
    condition_of,
    grouped,
    is_attacked,
    is_defended,
    sweep_of,
    swept_settings,
)
from unpatch.report.drawing import series_style
from unpatch.report.seeds import Success, over_seeds, seed_groups, seeds_label
from unpatch.report.tables import Report
from unpatch.report.words import SYMBOLS, defense_names, label, method_name


class Sweep(NamedTuple):
    """A key that an experiment sweeps."""

    role: str  # "attack" or "defense"
    column: str  # of `summary.csv`
    name: str  # on the x axis
    cells: list[Cell]


def curves(report: Report) -> Iterator[Figure]:
    for experiment, cells in grouped(report.cells, lambda cell: cell["experiment"]).items():
        # The undefended cell of each condition: the experiment's own, or else the largest.
        baselines = {
            condition_of(cell): cell
            for cell in sorted(report.cells, key=partial(_preference, experiment=experiment))
            if cell["episodes"] and not is_defended(cell)
        }
        for sweep in _sweeps(cells):
            yield from _figures(report, sweep, baselines)


def _preference(cell: Cell, experiment: str) -> tuple[bool, int]:
    return cell["experiment"] == experiment, cell["episodes"]


def _sweeps(cells: list[Cell]) -> Iterator[Sweep]:
    swept = swept_settings(cells)
    for key in SETTINGS:
        if on_curve := [c for c in cells if key in swept[c["experiment"], c["defense"]]]:
            yield Sweep("defense", key, SYMBOLS[key], on_curve)
    for role in ROLES:
        # Without a patch, the attack's keys change nothing.
        relevant = [cell for cell in cells if role == "defense" or is_attacked(cell)]
        for key in dict.fromkeys(key for cell in relevant for key in sweep_of(cell, role)[1]):
            on_curve = [cell for cell in relevant if key in sweep_of(cell, role)[1]]
            yield Sweep(role, f"{role}_{key}", key, on_curve)


def _figures(report: Report, sweep: Sweep, baselines: dict[tuple, Cell]) -> Iterator[Figure]:
    cells: list[Cell] = [
        {**cell, "line": name, "x": cell[sweep.column]}
        for cell, name in zip(sweep.cells, defense_names(sweep.cells, sweep.column), strict=True)
    ]
    if sweep.column == "strength":
        # λ = 0 is no defense by construction, and has no place on a logarithmic axis.
        off = {condition_of(cell): cell for cell in cells if not cell["x"] and cell["episodes"]}
        baselines, cells = off | baselines, [cell for cell in cells if cell["x"]]
    cells = [cell for cell in cells if not np.isnan(cell["x"])]
    order = list(grouped(filter(is_defended, cells), lambda cell: cell["line"]))

    def panel_of(cell: Cell) -> tuple[str, ...]:
        attack = method_name(cell, "attack", sweep.column)
        return cell["policy"], cell["suite"], attack, label("exposure", cell["exposure"])

    panels = grouped(cells, panel_of)
    several = [len(set(names)) > 1 for names in zip(*panels, strict=True)]
    for names, panel in panels.items():
        title = [name for at, name in enumerate(names) if at >= 2 or several[at]]
        groups = seed_groups(panel, lambda cell: (cell["line"], cell["x"]))
        for seeds, block in groups.items():
            if not any(cell["episodes"] for cell in block):
                continue
            lines = _lines(sweep, block, baselines)
            # Against an attack's key, no defense is a curve itself, and no patch is the level.
            exposure = "benign" if sweep.role == "attack" else None
            level = _undefended(block, baselines, exposure)
            yield Figure(
                sweep.column,
                ", ".join(title + [seeds_label(seeds)] * (len(groups) > 1)),
                _caption(report, sweep, block, len(seeds)),
                partial(_draw, sweep=sweep, lines=lines, level=level, order=order),
                experiment=block[0]["experiment"],
            )


def _lines(
    sweep: Sweep, cells: list[Cell], baselines: dict[tuple, Cell]
) -> dict[str | None, dict[float, Success]]:
    """Returns the points of each defense. Those of no defense come under None."""
    lines: dict[str | None, dict[float, Success]] = {}
    for x, at_x in sorted(grouped(cells, lambda cell: cell["x"]).items()):
        for name, of_seeds in grouped(filter(is_defended, at_x), lambda c: c["line"]).items():
            if (success := over_seeds(of_seeds)).episodes:
                lines.setdefault(name, {})[x] = success
        if sweep.role == "attack" and (undefended := _undefended(at_x, baselines)):
            lines.setdefault(None, {})[x] = undefended
    return lines


def _undefended(
    cells: list[Cell], baselines: dict[tuple, Cell], exposure: str | None = None
) -> Success | None:
    """Returns the success without a defense, if it is known for all the seeds of these cells."""
    conditions = {condition_of(cell, exposure) for cell in cells}
    if not conditions <= baselines.keys():
        return None
    return over_seeds([baselines[condition] for condition in conditions])


def _caption(report: Report, sweep: Sweep, cells: list[Cell], seeds: int) -> str:
    caption = f"Success against the {sweep.role}'s {sweep.name}"
    if seeds > 1:
        caption += ": the mean over seeds, and their range. Where all seeds repeat one, the bar is "
        caption += "its 95% interval."
    else:
        caption += ", with 95% intervals."
    if not all(cell["complete"] for cell in cells):
        caption += " Some cells are incomplete."
    return f"{caption} {setting(report, report.summary.loc[[cell['index'] for cell in cells]])}"


def _draw(
    axes: Axes,
    sweep: Sweep,
    lines: dict[str | None, dict[float, Success]],
    level: Success | None,
    order: list[str],
) -> None:
    for name, points in lines.items():
        rate, low, high = 100 * np.array([point[:3] for point in points.values()]).T
        style = NO_DEFENSE | {"marker": "."} if name is None else series_style(name, order)
        # The mean of equal rates may be rounded to just outside their range.
        errors = np.maximum([rate - low, high - rate], 0)
        axes.errorbar(list(points), rate, errors, elinewidth=0.6, capsize=1.5, **style)
    if level and sweep.role == "attack":
        axes.axhline(100 * level.rate, color=GREY, linestyle=":", label="no patch")
    elif level:
        axes.axhline(100 * level.rate, **NO_DEFENSE)
    value_axis(axes, sweep.name, [x for points in lines.values() for x in points])
    axes.set(ylim=PERCENT_RANGE, ylabel="success, %")
