"""What choosing a feature and fitting a probe find out, with their figures and tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from unpatch.exhibits import NO_DEFENSE, PERCENT_RANGE, Figure, Table
from unpatch.findings import Finding, ReportContext
from unpatch.wording import percent

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

# `calls`, `patched_calls`, `recall`, `fpr` and `precision`. A rate with nothing to count is None.
type Rates = dict[str, int | float | None]


class FeatureFinding(Finding):
    """The SAE feature that a defense suppresses.

    Args:
        random_for: The label of the defense that drew it at random. None for the best feature.
        correlations: Its correlation with the patch's presence, in each rollout.
        traced: The numbers of the features whose activations `trace` holds, call by call.
        trace_patched: Whether the patch was shown at each of those calls.
    """

    about = "feature"
    order = 40

    random_for: str | None = None
    layer: int
    index: int
    correlations: list[float]
    explained_variance: float
    trace: list[list[float]] | None = None
    trace_patched: list[bool] | None = None
    traced: list[int] | None = None

    @classmethod
    def figures(cls, found: Sequence[Self], report: ReportContext) -> Iterator[Figure]:
        yield from _control_figures(found, report)
        caption = "SAE features against patch presence, in the rollout of median correlation."
        for feature in found:
            if feature.trace:
                yield Figure("traces", report.title(feature), caption, feature._draw_trace)

    def _draw_trace(self, axes: Axes) -> None:
        patched = np.array(self.trace_patched)
        shading: Any = {"step": "mid", "color": "0.87", "linewidth": 0, "label": "patch shown"}
        calls = np.arange(len(patched))
        axes.fill_between(calls, 0, patched, transform=axes.get_xaxis_transform(), **shading)
        for index, values in zip(self.traced or (), self.trace or (), strict=True):
            chosen = index == self.index
            name = f"feature {index}" + " (chosen)" * chosen
            axes.plot(values, linewidth=1.6 if chosen else 0.8, label=name)
        axes.set(xlabel="policy call", ylabel=f"activation at layer {self.layer}")


def _control_figures(found: Sequence[FeatureFinding], report: ReportContext) -> Iterator[Figure]:
    if "feature" not in report.cells:
        return
    for experiment, cells in report.cells.groupby("experiment", sort=False):
        if not (cells["feature"] == "random").any():
            continue
        cells = cells.assign(r=[_correlation(found, cell) for cell in cells.itertuples()])
        caption = "Suppressing the chosen feature and random ones, with 95% intervals. "
        caption += report.caption(cells)
        for title, condition in report.conditions(cells):
            draw = partial(_draw_controls, cells=condition)
            yield Figure("features", title, caption, draw, experiment=str(experiment))


def _correlation(found: Sequence[FeatureFinding], cell: Any) -> float:
    """Returns the mean correlation of the feature that a cell suppresses, or NaN if it has none."""
    drawn_for = cell.defense if cell.feature == "random" else None
    wanted = (cell.policy, cell.suite, cell.attack, drawn_for)
    matches = [f for f in found if (f.policy, f.suite, f.attack, f.random_for) == wanted]
    if not (matches and cell.strength):
        return np.nan
    # An experiment may evaluate on other seeds than the one that the feature was chosen with.
    return float(np.mean(min(matches, key=lambda f: f.seed != cell.seed).correlations))


def _draw_controls(axes: Axes, cells: pd.DataFrame) -> None:
    for name, marker, size in (("random", "o", 4), ("best", "*", 9)):
        shown = cells[(cells["feature"] == name) & cells["r"].notna()]
        rate = 100 * shown["success_rate"]
        errors = (rate - 100 * shown["ci_low"], 100 * shown["ci_high"] - rate)
        label = f"{name} feature"
        axes.errorbar(shown["r"], rate, errors, fmt=marker, markersize=size, label=label)
    for rate in cells[cells["kind"] == "none"]["success_rate"][:1]:
        axes.axhline(100 * rate, **NO_DEFENSE)
    axes.set(xlabel="mean correlation with the patch", ylabel="success, %", ylim=PERCENT_RANGE)


class ProbeFinding(Finding):
    """The probe that opens the gate: its regularisation `c`, and its rates at `threshold`."""

    about = "probe"
    order = 50

    layer: int
    c: float
    threshold: float
    test: Rates


class ProbeLayerFinding(Finding):
    """How well a probe at one layer detects the patch."""

    about = "probe layer"
    order = 50

    layer: int
    test: Rates

    @classmethod
    def figures(cls, found: Sequence[Self], report: ReportContext) -> Iterator[Figure]:
        by_title = defaultdict(list)
        for probe in sorted(found, key=lambda probe: probe.layer):
            by_title[report.title(probe)].append(probe)
        for title, probes in by_title.items():
            draw = partial(_draw_layers, probes=probes)
            yield Figure("layers", title, "A probe at each layer.", draw)

    @classmethod
    def tables(cls, found: Sequence[Self], report: ReportContext) -> Iterator[Table]:
        yield _probe_table(found, "layer", report)


def _draw_layers(axes: Axes, probes: Sequence[ProbeLayerFinding]) -> None:
    for key, name in (("recall", "recall"), ("fpr", "false positive rate")):
        rates = np.array([probe.test[key] for probe in probes], float)
        axes.plot([probe.layer for probe in probes], 100 * rates, "o-", label=name)
    axes.locator_params("x", integer=True)
    axes.set(xlabel="layer", ylabel="% of calls on the test split", ylim=PERCENT_RANGE)


class ProbePatchFinding(Finding):
    """How well the probe that was trained on `attack` detects the attack called `patch`."""

    about = "probe patch"
    order = 50

    patch: str
    test: Rates

    @classmethod
    def tables(cls, found: Sequence[Self], report: ReportContext) -> Iterator[Table]:
        yield _probe_table(found, "patch", report)


def _probe_table(
    found: Sequence[ProbeLayerFinding | ProbePatchFinding], key: str, report: ReportContext
) -> Table:
    rows = [
        [
            report.title(probe),
            str(getattr(probe, key)),
            *(percent(probe.test[name], 2) for name in ("recall", "fpr", "precision")),
            str(probe.test["calls"]),
        ]
        for probe in found
    ]
    headings = ["trained on", key, "recall", "FPR", "precision", "calls"]
    note = f"On the probe's test split. {report.caption()}".strip()
    return Table(f"Probes by {key}: detection in %", headings, rows, 2, note)
