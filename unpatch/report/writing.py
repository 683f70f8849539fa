"""Writes a report's files: CSV, LaTeX, figures, and the page that holds them all."""

import base64
import itertools
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from unpatch.exhibits import Figure
from unpatch.kernels.seeds import digest
from unpatch.policies.fingerprint import fingerprint
from unpatch.report import latex
from unpatch.report.answer import answer
from unpatch.report.files import Destination, destination_in, is_whole, replace_report
from unpatch.report.layout import experiment_tables
from unpatch.report.main_table import main_table
from unpatch.report.tables import Report
from unpatch.store.folder import RunFolder

type Files = dict[str, bytes]  # by their path within the report


def write_report(folder: RunFolder, report: Report) -> None:
    """Writes a run's own `report/`."""
    write_report_to(destination_in(folder), report)


def write_report_to(destination: Destination, report: Report) -> None:
    """Writes the files, unless they are already there and up to date."""
    csv = _csv(report)
    if not is_whole(destination, source := _source(report, csv)):
        replace_report(destination, csv | _documents(report), source)


def is_written(folder: RunFolder, report: Report) -> bool:
    return is_whole(destination_in(folder), _source(report, _csv(report)))


def _source(report: Report, csv: Files) -> str:
    """Returns a digest of all that the files are made from."""
    shared = (
        Path(__file__).parents[1] / f"{name}.py" for name in ("exhibits", "findings", "wording")
    )
    code = fingerprint([*sorted(Path(__file__).parent.glob("*.*")), *shared])
    runs = [(name, run.record, run.made_with) for name, run in report.each_run.items()]
    return digest(code, runs, report.remarks, [content.decode() for content in csv.values()])


def _csv(report: Report) -> Files:
    tables = {
        "success.csv": main_table(report).as_numbers(),
        "summary.csv": report.summary,
        "detection.csv": report.detection,
        "comparisons.csv": report.comparisons,
        "tasks.csv": report.tasks,
    }
    return {
        name: table.map(_inert).rename(columns=_inert).to_csv(index=False).encode()
        for name, table in tables.items()
    }


def _documents(report: Report) -> Files:
    import jinja2

    from unpatch.report.stages import stage_tables  # `status` needs no stage's code

    files: Files = {}
    main = [table for table in [main_table(report).as_text()] if table.rows]
    names = report.summary["experiment"].unique()
    experiments = {name: experiment_tables(report, name) for name in names}
    of_stages = list(stage_tables(report))
    # The main table comes first, so that no other can take its file's name.
    stems = [
        _add(files, "tables", table.title.split(" in %")[0], {"tex": latex.table(table).encode()})
        for table in itertools.chain(main, *experiments.values(), of_stages)
    ]
    files["tables.tex"] = latex.document(stems).encode()

    lead, lines = answer(report)
    template = jinja2.Template(
        Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True
    )
    files["index.html"] = template.render(
        lead=lead,
        lines=lines,
        incomplete=(~report.summary["complete"].astype(bool)).sum(),
        main=main,
        experiments=experiments,
        stage_tables=of_stages,
        galleries=_add_figures(files, report),
        notes=report.stage_notes,
        caveats=report.caveats,
        runs={name: _provenance(run) for name, run in report.each_run.items()},
    ).encode()
    return files


def _add_figures(files: Files, report: Report) -> list[dict[str, Any]]:
    """Adds the figures' files. For the page, returns the panels that share a caption together."""
    from unpatch.report.drawing import files_of  # Matplotlib is slow to import
    from unpatch.report.figures import figures

    panels = figures(report)
    uses = Counter((panel.experiment, panel.name) for panel in panels)

    def add(panel: Figure) -> tuple[str, str]:
        title = panel.title * (uses[panel.experiment, panel.name] > 1)
        contents = files_of(panel)
        _add(files, "figures", f"{panel.experiment or ''} {panel.name} {title}", contents)
        return panel.title, base64.b64encode(contents["png"]).decode()

    groups = itertools.groupby(panels, lambda panel: (panel.experiment, panel.caption))
    return [
        {"experiment": experiment, "caption": caption, "panels": [add(panel) for panel in group]}
        for (experiment, caption), group in groups
    ]


def _add(files: Files, folder: str, title: str, contents: dict[str, bytes]) -> str:
    """Adds a file for each suffix, named after the title, and returns the stem of their names."""
    base = "-".join(re.findall("[a-z0-9]+", title.lower()))[:100] or "untitled"
    stems = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    stem = next(s for s in stems if not any(f"{folder}/{s}.{end}" in files for end in contents))
    files.update({f"{folder}/{stem}.{suffix}": content for suffix, content in contents.items()})
    return stem


def _provenance(run: Report) -> dict[str, Any]:
    return {
        "made_with": run.made_with,
        "versions": [*run.record.get("earlier_versions", ()), run.record.get("versions", {})],
        "config": json.dumps(run.record.get("config", {}), indent=2, ensure_ascii=False),
    }


def _inert(value: Any) -> Any:
    """Quotes a name that starts like a formula, which a spreadsheet would run."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
