"""Commands that start, plan and run an experiment."""

import traceback
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from unpatch.cli.app import app, load
from unpatch.errors import UnpatchError

STAGES = {
    "attack": "Make the patches that a config's cells need, and stop.",
    "collect": "Collect the frames and activations that its patches and defenses learn from.",
    "fit": "Fit its defenses, with the patches and rollouts that they need, and stop.",
    "tune": "Run all that comes before evaluation, tuning included, and stop.",
}
InProcess = Annotated[
    bool, Parameter(help="Do all work in this process, without Ray, so that a debugger works.")
]


@app.command(sort_key=0)
def demo(*overrides: str, out: str = "runs/demo", in_process: InProcess = False) -> None:
    """Run the whole pipeline with the bundled policy. Needs no GPU.

    Args:
        overrides: Changes to the demo's config, as key=value.
        out: The run folder.
    """
    from unpatch.config.loading import DEMO

    run(DEMO, *overrides, out=out, in_process=in_process)


@app.command(sort_key=1)
def init(path: Path = Path("experiment.yaml"), /) -> None:
    """Write a commented starter config."""
    from unpatch.config.loading import STARTER

    if path.exists():
        raise UnpatchError(f"{path} already exists. Give another name: unpatch init NAME.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(STARTER.read_bytes())
    print(f"Wrote {path}")


@app.command(sort_key=2)
def plan(config: Path, /, *overrides: str, out: str | None = None) -> None:
    """Show a config's stages: done, to do and a rough time. Runs nothing.

    Args:
        config: A YAML file.
        overrides: Changes to it, as key=value.
        out: A run folder whose finished work should count.
    """
    checked = load(config, overrides)
    from unpatch.flows.opening import setups_for

    setups = setups_for(checked, out)
    from unpatch.flows import pipeline
    from unpatch.flows.planner import sensitivities
    from unpatch.flows.progress import clock
    from unpatch.report.terminal import show_table

    stages = pipeline.plan(checked, setups, out)
    rows = ([s.name, s.unit, str(s.done), str(s.to_do), clock(s.seconds)] for s in stages)
    show_table("Plan", ["stage", "unit", "done", "to do", "rough time"], rows)
    episodes = sum(stage.to_do for stage in stages if stage.unit == "episodes")
    print(f"{episodes} episodes to do, in roughly {clock(sum(s.seconds for s in stages))} overall.")
    print(*sensitivities(checked, setups), sep="\n")


@app.command(sort_key=3)
def run(
    config: Path,
    /,
    *overrides: str,
    out: str,
    address: str | None = None,
    in_process: InProcess = False,
) -> None:
    """Run whatever a config needs. The same command resumes it.

    Args:
        config: A YAML file.
        overrides: Changes to it, as key=value.
        out: The run folder: a path, or s3://BUCKET/FOLDER.
        address: HOST:PORT of a Ray cluster's head. Without it, this machine alone is used.
    """
    report = _run(config, overrides, out, "evaluate", address, in_process)
    from unpatch.report.terminal import show_report

    show_report(report)
    print(f"Wrote {out.rstrip('/')}/report/index.html")


def _run(
    config: Path,
    overrides: tuple[str, ...],
    out: str,
    until: Any,
    address: str | None,
    in_process: bool,
) -> Any:
    checked = load(config, overrides)
    from unpatch.flows.opening import setups_for

    setups = setups_for(checked, out)
    from unpatch.flows import pipeline

    try:
        return pipeline.run(checked, setups, out, until, address, in_process)
    except OSError:
        if in_process:  # the user's code may have raised it, and `main` shows only its message
            traceback.print_exc()
        raise


def _add_stage_command(stage: str, description: str) -> None:
    def command(
        config: Path,
        /,
        *overrides: str,
        out: str,
        address: str | None = None,
        in_process: InProcess = False,
    ) -> None:
        report = _run(config, overrides, out, stage, address, in_process)
        print(*report.notes, f"Wrote {out}", sep="\n")

    app.command(command, name=stage, help=description, group="Single stages")


for _stage in STAGES.items():
    _add_stage_command(*_stage)
