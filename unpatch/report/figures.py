"""Which figures a run has, and their files."""

import io
import itertools
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure as Canvas

from unpatch.report import plots
from unpatch.report.captions import setting
from unpatch.report.tables import Report
from unpatch.report.words import CONDITION, labels, varying, worded
from unpatch.store.artefacts import ArtefactStore

MOST_PANELS, MOST_DOTS = 12, 80
_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 9}


class Figure(NamedTuple):
    experiment: str | None
    name: str
    caption: str
    draw: Callable[..., None]
    panels: list[tuple[str, Any]]  # a title, and what is drawn
    panel_size: tuple[float, float] = (3.6, 2.9)

    def files(self) -> dict[str, bytes]:
        """By suffix."""
        width, height = self.panel_size
        across = min(len(self.panels), int(11 / width))
        down = math.ceil(len(self.panels) / across)
        # A name may have letters that the font lacks.
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
            canvas = Canvas((across * width, down * height), layout="constrained")
            for number, (title, data) in enumerate(self.panels, 1):
                axes = canvas.add_subplot(down, across, number)
                axes.set_title(textwrap.fill(title, int(13 * width)))
                self.draw(axes, data)
            files = {"png": io.BytesIO(), "pdf": io.BytesIO()}
            for suffix, file in files.items():
                # Without a date, the same figure is the same file.
                canvas.savefig(file, format=suffix, dpi=150, metadata={"CreationDate": None})
                canvas.set_layout_engine("none")  # it is laid out now, which is half the work
        return {suffix: file.getvalue() for suffix, file in files.items()}


def figures(report: Report, store: ArtefactStore) -> Iterator[Figure]:
    for figure in itertools.chain(_of_experiments(report), _of_stages(report, store)):
        for panels in itertools.batched(figure.panels, MOST_PANELS, strict=False):
            yield figure._replace(panels=list(panels))


def _of_experiments(report: Report) -> Iterator[Figure]:
    cells = report.record.get("cells", [])
    summary = worded(report.summary).assign(
        amount=report.summary["strength"],
        kind=[cell["kind"] for cell in cells],
        feature=[cell.get("feature") for cell in cells],
        r=[_correlation(report, cell) for cell in cells],
    )
    for name, rows in summary[summary["episodes"] > 0].groupby("experiment", sort=False):
        where = setting(report, rows)
        if (rows.groupby([*CONDITION, "defense"])["strength"].nunique() > 1).any():
            caption = f"Success against λ: the mean over seeds, and their range. {where}"
            panels = _panels(rows, [key for key in CONDITION if key != "seed"])
            panels = [(title, own) for title, own in panels if own["amount"].any()]
            yield Figure(str(name), "strength", caption, plots.strengths, panels)
        elif (rows["feature"] == "random").any():
            caption = f"Suppressing the chosen feature, and random ones. {where}"
            yield Figure(str(name), "features", caption, plots.controls, _panels(rows, CONDITION))
        elif len(rows) <= MOST_DOTS:
            size = (7.0, 1.2 + 0.11 * len(rows) + 0.1 * rows.groupby(CONDITION).ngroups)
            caption = f"Success in each cell. {where}"
            yield Figure(str(name), "success", caption, plots.success, [("", rows)], size)


def _of_stages(report: Report, store: ArtefactStore) -> Iterator[Figure]:
    def having(key: str) -> list[tuple[str, Any]]:
        found = (f for f in report.findings if f.get(key))
        return [(report.about(f) + (f.get("subject") or f["attack"]), f) for f in found]

    stored = ((title, store.get("pixels", f["digest"])) for title, f in having("digest"))
    patches = [(title, patch["pixels"]) for title, patch in stored if patch]
    by_layer = defaultdict(list)
    for title, finding in having("test"):
        if finding["about"] == "probe layer":
            by_layer[title].append(finding)
    traces = "SAE features against patch presence, in the rollout of median correlation."
    yield Figure(None, "patches", "The patches.", plots.patch, patches, (1.8, 1.9))
    yield Figure(None, "losses", "Loss curves.", plots.losses, having("losses"), (2.7, 2.2))
    yield Figure(None, "traces", traces, plots.trace, having("trace"), (5.4, 3.2))
    yield Figure(None, "layers", "A probe at each layer.", plots.layers, list(by_layer.items()))
    yield Figure(None, "tuning", "The trials of tuning.", plots.trials, having("trials"))


def _panels(rows: pd.DataFrame, keys: list[str]) -> list[tuple[str, Any]]:
    named = varying(rows, keys) or ["exposure"]
    return [(labels(own.iloc[0], named), own) for _, own in rows.groupby(keys, sort=False)]


def _correlation(report: Report, cell: dict[str, Any]) -> float:
    """Of the feature that a cell suppresses."""
    wanted = {key: cell[key] for key in ("policy", "suite", "attack")}
    wanted |= {
        "about": "feature",
        "random_for": cell["defense"] if cell.get("feature") == "random" else None,
    }
    found = [f for f in report.findings if wanted.items() <= f.items()] if cell["strength"] else []
    found.sort(key=lambda f: f["seed"] != cell["seed"])
    return float(np.mean(found[0]["correlations"])) if found else math.nan
