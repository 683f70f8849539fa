"""Decides which figures a report has."""

from unpatch.exhibits import Figure
from unpatch.report.curves import curves
from unpatch.report.dots import dots
from unpatch.report.stages import stage_figures
from unpatch.report.tables import Report


def figures(report: Report) -> list[Figure]:
    """An experiment is drawn as dots only if it has no curve, and no method draws it."""
    found = [*curves(report), *stage_figures(report)]
    drawn = {figure.experiment for figure in found}
    plain = (name for name in report.summary["experiment"].unique() if name not in drawn)
    return [figure for name in plain for figure in dots(report, name)] + found
