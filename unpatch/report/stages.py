"""Collects the figures and tables that the findings of a run's stages bring with them."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pandas as pd

from unpatch.exhibits import Figure, Table
from unpatch.findings import Finding
from unpatch.report.captions import policies, setting
from unpatch.report.cells import CONDITION
from unpatch.report.tables import Report
from unpatch.report.words import labels, varying
from unpatch.store.artefacts import ArtefactStore


class Context:
    """The `ReportContext` of one run."""

    def __init__(self, report: Report) -> None:
        self._report = report

    @cached_property
    def cells(self) -> pd.DataFrame:
        begun = [cell for cell in self._report.cells if cell["episodes"]]
        if not begun:
            return self._report.summary[:0]
        return pd.DataFrame(begun, [cell["index"] for cell in begun]).drop(columns="index")

    def title(self, finding: Finding, subject: str | None = None) -> str:
        return self._report.setup_of(finding) + (subject or finding.attack or "")

    def caption(self, cells: pd.DataFrame | None = None) -> str:
        if cells is None:
            return policies(self._report, self._report.summary)
        return setting(self._report, cells)

    def conditions(self, cells: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
        named = varying(cells, CONDITION) or ["exposure"]
        groups = cells.groupby(CONDITION, sort=False)
        return [(labels(group.iloc[0], named), group) for _, group in groups]

    def pixels(self, digest: str) -> np.ndarray | None:
        folder = self._report.folder
        patch = folder and ArtefactStore(folder.cache / "artefacts").get("pixels", digest)
        return patch["pixels"] if patch else None


def stage_figures(report: Report) -> Iterator[Figure]:
    for run, kind, found, context in _by_class(report):
        for figure in kind.figures(found, context):
            if run:  # it shows one run under that run's own labels, so it goes with the stages
                title = ", ".join(filter(None, [run, figure.experiment, figure.title]))
                figure = figure._replace(title=title, experiment=None)
            yield figure


def stage_tables(report: Report) -> Iterator[Table]:
    for run, kind, found, context in _by_class(report):
        for table in kind.tables(found, context):
            if table.rows:
                yield table._replace(title=f"{run}: {table.title}") if run else table


def _by_class(report: Report) -> Iterator[tuple[str, type[Finding], list[Finding], Context]]:
    """Yields each run's findings class by class."""
    for name, run in report.each_run.items():
        context = Context(run)
        for kind in dict.fromkeys(map(type, run.findings)):
            yield name, kind, [f for f in run.findings if type(f) is kind], context
