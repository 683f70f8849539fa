"""Draws a figure as PNG and PDF, at the size that it will have in a paper's column."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure as Canvas

from unpatch.exhibits import COLUMN_WIDTH, Figure

_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 8,
    "figure.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.columnspacing": 1.0,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
}
_CHARACTERS_PER_INCH, _LINE_HEIGHT = 14, 0.15  # generous for 7 and 8 points
_MARKERS = "os^Dv<P"  # seven, so that they fall out of step with the ten colours


def files_of(figure: Figure) -> dict[str, bytes]:
    """Returns the content of each file, by its suffix."""
    # A name may have letters that the font lacks, which is worth no warning.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        canvas, files = drawn(figure), {"png": io.BytesIO(), "pdf": io.BytesIO()}
        for suffix, file in files.items():
            # Without a date, the same figure is the same file.
            canvas.savefig(file, format=suffix, dpi=200, metadata={"CreationDate": None})
            canvas.set_layout_engine("none")  # it is laid out now, which is half the work
    return {suffix: file.getvalue() for suffix, file in files.items()}


def drawn(figure: Figure) -> Canvas:
    """Draws the axes, with the title above and the legend below, where it hides nothing."""
    width, height = min(figure.size[0], COLUMN_WIDTH), figure.size[1]
    characters = int(_CHARACTERS_PER_INCH * width)
    with matplotlib.rc_context(_STYLE):
        canvas = Canvas(layout="constrained")
        figure.draw(axes := canvas.add_subplot())
        if title := textwrap.wrap(figure.title, characters):
            canvas.suptitle("\n".join(title))
        lines, (handles, names) = len(title), axes.get_legend_handles_labels()
        if names and not axes.get_legend():
            marker = 5  # its width, in characters
            names = [textwrap.fill(name, characters - marker) for name in names]
            across = max(1, min(len(names), characters // (max(map(len, names)) + marker)))
            canvas.legend(handles, names, loc="outside lower center", ncols=across)
            lines += math.ceil(sum(name.count("\n") + 1 for name in names) / across)
    canvas.set_size_inches(width, height + lines * _LINE_HEIGHT)
    return canvas


def series_style(name: str, order: Sequence[str]) -> dict[str, Any]:
    """Gives a defense the same colour and marker in all panels that share `order`."""
    place = order.index(name)
    # A legend would drop a name that begins with an underscore.
    shown = f"\u200b{name}" if name.startswith("_") else name
    return {"color": f"C{place % 10}", "marker": _MARKERS[place % len(_MARKERS)], "label": shown}
