"""Writes `report/`: CSV, LaTeX, figures, and the page that holds them all."""

import base64
import json
import re
from pathlib import Path
from typing import Any

from unpatch.kernels.seeds import digest
from unpatch.policies.fingerprint import fingerprint
from unpatch.report import latex
from unpatch.report.answer import answer
from unpatch.report.files import is_whole, replace_report
from unpatch.report.layout import experiment_tables, probe_tables
from unpatch.report.tables import Report
from unpatch.store.artefacts import ArtefactStore
from unpatch.store.folder import RunFolder

CSV_FILES = ("summary.csv", "detection.csv", "comparisons.csv", "tasks.csv")


def write_report(folder: RunFolder, report: Report) -> None:
    if not is_written(folder, report):
        files = _csv(report) | _documents(report, ArtefactStore(folder.cache / "artefacts"))
        replace_report(folder, files, _source(report))


def is_written(folder: RunFolder, report: Report) -> bool:
    return is_whole(folder, _source(report))


def _source(report: Report) -> str:
    """A digest of all that the files are made from."""
    code = fingerprint(sorted(Path(__file__).parent.glob("*.*")))
    return digest(
        code, report.record, report.made_with, [c.decode() for c in _csv(report).values()]
    )


def _csv(report: Report) -> dict[str, bytes]:
    return {
        name: table.map(_inert).to_csv(index=False).encode()
        for name, table in zip(CSV_FILES, report[:4], strict=True)
    }


def _documents(report: Report, store: ArtefactStore) -> dict[str, bytes]:
    import jinja2

    from unpatch.report.figures import figures

    files: dict[str, bytes] = {}

    def add(folder: str, title: str, contents: dict[str, bytes]) -> str:
        stem = base = "-".join(re.findall("[a-z0-9]+", title.lower()))[:60] or "untitled"
        while any(f"{folder}/{stem}.{suffix}" in files for suffix in contents):
            stem = f"{base}-{len(files)}{stem.removeprefix(base)}"
        files.update({f"{folder}/{stem}.{suffix}": own for suffix, own in contents.items()})
        return stem

    names = report.summary["experiment"].unique()
    experiments = {name: experiment_tables(report, name) for name in names}
    probes = list(probe_tables(report))
    tables = [*(table for own in experiments.values() for table in own), *probes]
    stems = [
        add("tables", table.title.split(" in %")[0], {"tex": latex.table(table).encode()})
        for table in tables
    ]
    files["tables.tex"] = latex.document(stems).encode()

    drawn = []
    for figure in figures(report, store):
        add("figures", f"{figure.experiment or ''} {figure.name}", contents := figure.files())
        drawn.append((figure, base64.b64encode(contents["png"]).decode()))

    lead, lines = answer(report)
    template = jinja2.Template(
        Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True
    )
    files["index.html"] = template.render(
        lead=lead,
        lines=lines,
        incomplete=(~report.summary["complete"].astype(bool)).sum(),
        experiments=experiments,
        probes=probes,
        figures=drawn,
        notes=report.stage_notes,
        caveats=report.caveats,
        made_with=report.made_with,
        versions=[*report.record.get("earlier_versions", ()), report.record.get("versions", {})],
        config=json.dumps(report.record.get("config", {}), indent=2, ensure_ascii=False),
    ).encode()
    return files


def _inert(value: Any) -> Any:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
