"""Opens the runs of a joint report, and gives each a name."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from unpatch.report.files import resolved
from unpatch.report.results import read_rows
from unpatch.store.folder import RunFolder, Where


@dataclass(frozen=True)
class Run:
    """A run's record and evaluation rows. Its labels may have been changed for a joint report."""

    name: str
    folder: RunFolder
    record: dict[str, Any]
    cells: list[dict[str, Any]]
    rows: pd.DataFrame


def distinct_folders(paths: Iterable[Where]) -> list[RunFolder]:
    """Opens each run once, however often and by whatever path it is named."""
    folders: dict[str, RunFolder] = {}
    for folder in map(RunFolder.existing, paths):
        folders.setdefault(str(resolved(folder.path)), folder)
    return list(folders.values())


def read_runs(folders: list[RunFolder]) -> list[Run]:
    records = [folder.record for folder in folders]
    cells = [record.get("cells", []) for record in records]
    several_seeds = len({cell["seed"] for of_run in cells for cell in of_run}) > 1
    return [
        Run(name, folder, record, of_run, read_rows(folder, several_seeds))
        for name, folder, record, of_run in zip(
            _names(folders), folders, records, cells, strict=True
        )
    ]


def _names(folders: list[RunFolder]) -> list[str]:
    """Names each run by as few of the last parts of its path as tell it from the others."""
    paths = [str(resolved(folder.path)).split("/") for folder in folders]

    def name(path: list[str]) -> str:
        count = 1
        while sum(other[-count:] == path[-count:] for other in paths) > 1:
            count += 1
        return "/".join(path[-count:])

    return [name(path) for path in paths]
