"""Draws an experiment as a dot for each cell, with its interval."""

import itertools
import textwrap
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from unpatch.exhibits import COLUMN_WIDTH, PERCENT_RANGE, Figure
from unpatch.report.captions import setting
from unpatch.report.cells import Cell, grouped
from unpatch.report.drawing import series_style
from unpatch.report.tables import Report
from unpatch.report.words import defense_names, labels, varying

MOST_DOTS = 40  # in a panel, unless one condition alone has more
_LABEL_WIDTH = 16  # in characters


def dots(report: Report, experiment: str) -> Iterator[Figure]:
    """Yields a panel for each policy, suite and seed, or several if it has many cells."""
    cells = [cell for cell in report.cells if cell["experiment"] == experiment]
    rows = report.summary.loc[[cell["index"] for cell in cells]]
    setup, down = varying(rows, ["policy", "suite", "seed"]), varying(rows, ["attack"])
    names = defense_names(cells)
    order = list(dict.fromkeys(names))
    cells = [{**c, "line": name} for c, name in zip(cells, names, strict=True) if c["episodes"]]
    for title, of_setup in grouped(cells, lambda cell: labels(cell, setup)).items():
        caption = "Success in each cell. "
        caption += "Some cells are incomplete. " * (not all(c["complete"] for c in of_setup))
        caption += setting(report, rows.loc[[cell["index"] for cell in of_setup]])
        conditions = grouped(of_setup, lambda cell: labels(cell, [*down, "exposure"]))
        defenses = len({cell["line"] for cell in of_setup})
        for batch in itertools.batched(conditions, max(1, MOST_DOTS // defenses), strict=False):
            panel = {_wrapped(name): conditions[name] for name in batch}
            label_lines = max(name.count("\n") + 1 for name in panel)
            height = 0.6 + len(panel) * (0.1 + max(0.09 * defenses, 0.12 * label_lines))
            draw = partial(_draw, conditions=panel, order=order)
            yield Figure("success", title, caption, draw, (COLUMN_WIDTH, height), experiment)


def _wrapped(name: str) -> str:
    return textwrap.fill(name, _LABEL_WIDTH)


def _draw(axes: Axes, conditions: dict[str, list[Cell]], order: list[str]) -> None:
    placed = [{**cell, "y": y} for y, cells in enumerate(conditions.values()) for cell in cells]
    defenses = grouped(placed, lambda cell: cell["line"])
    for number, (name, cells) in enumerate(defenses.items()):
        y, rate, low, high = np.array(
            [[cell[key] for key in ("y", "success_rate", "ci_low", "ci_high")] for cell in cells]
        ).T
        y += 0.7 * ((number + 0.5) / len(defenses) - 0.5)
        errors = 100 * np.array([rate - low, high - rate])
        axes.errorbar(100 * rate, y, xerr=errors, linestyle="none", **series_style(name, order))
    axes.set_yticks(range(len(conditions)), list(conditions))
    axes.set(xlim=PERCENT_RANGE, ylim=(len(conditions) - 0.5, -0.5))
    axes.set_xlabel("success, % (95% interval)")
