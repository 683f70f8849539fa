"""Describes the tables and figures of a report, so that a method can bring its own."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from unpatch.wording import numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GREY = "0.45"
COLUMN_WIDTH = 3.3  # in inches, of a paper with two columns
NO_DEFENSE: dict[str, Any] = {"color": GREY, "linestyle": "--", "label": "no defense"}
PERCENT_RANGE = (-2, 102)  # leaves room for the markers at 0 and 100


class Table(NamedTuple):
    """A table of plain text, which the report escapes for the page and for LaTeX.

    Args:
        title: Its heading. The part before " in %" also names its file.
        headings: The name of each column.
        rows: The entries, row by row.
        labelled: How many of the first columns name the row. The others hold numbers.
        note: The rest of its caption.
    """

    title: str
    headings: list[str]
    rows: list[list[str]]
    labelled: int
    note: str = ""


class Figure(NamedTuple):
    """One panel, which the report writes as a PNG and a PDF of a column's width.

    Args:
        name: Names its files. Where several figures share a name, their titles are added.
        title: Stands above the axes.
        caption: Stands below the figure on the page.
        draw: Draws on Matplotlib axes. The report adds a legend for whatever has a label.
        size: Its width and height in inches, without title and legend.
        experiment: The experiment beside whose tables it is shown, if any.
    """

    name: str
    title: str
    caption: str
    draw: Callable[[Axes], None]
    size: tuple[float, float] = (COLUMN_WIDTH, 2.0)
    experiment: str | None = None


def draw_losses(axes: Axes, losses: Sequence[float], updates: int, name: str) -> None:
    """Draws losses that were measured at even steps, the last of them after `updates`."""
    axes.plot(np.linspace(0, updates, len(losses) + 1)[1:], losses, "o-")
    axes.set(xlabel="update", ylabel=name)


def value_axis(axes: Axes, name: str, values: Sequence[float]) -> None:
    """Labels the x axis of a setting, and makes it logarithmic if the values span a wide range."""
    from matplotlib.ticker import NullLocator

    values = sorted(set(values))
    logarithmic = values[0] > 0 and values[-1] >= 10 * values[0]
    axes.set(xscale="log" if logarithmic else "linear", xlabel=name)
    rounded = numbers(values)
    texts = [f"{v:.0f}" if v == round(v) and abs(v) < 1e6 else rounded[v] for v in values]
    places = np.log(values) if logarithmic else np.array(values, float)
    # About 45 characters fit along the axis. A label that would touch the last one is left out.
    room = (max(map(len, texts)) + 1) * np.ptp(places) / 45
    last = -np.inf
    for index, place in enumerate(places):
        if place - last < room:
            texts[index] = ""
        else:
            last = place
    axes.set_xticks(values, texts)
    axes.xaxis.set_minor_locator(NullLocator())
