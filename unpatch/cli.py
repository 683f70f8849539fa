"""The `unpatch` command. Each command imports what it needs, so that help and errors are quick."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter, validators

from unpatch.errors import UnpatchError

app = App(
    name="unpatch",
    help="Test robot policies against adversarial image patches in LIBERO, and defend them.",
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
)
Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]
STAGES = {
    "attack": "Make a config's patches, and stop.",
    "collect": "Collect the activations for its SAEs, feature and probe, and stop.",
    "fit": "Train its SAEs and probe, choose the feature, and stop.",
    "tune": "Run all that comes before evaluation, tuning included, and stop.",
}


@app.command(sort_key=0)
def demo(*overrides: str, out: Path = Path("runs/demo")) -> None:
    """Run the whole pipeline with the bundled policy. Needs no GPU.

    Args:
        overrides: Changes to the demo's config, as key=value.
        out: The run folder.
    """
    from unpatch.config.loading import DEMO

    run(DEMO, *overrides, out=out)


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
def plan(config: Path, /, *overrides: str, out: Path | None = None) -> None:
    """Show a config's stages: done, to do and a rough time. Runs nothing.

    Args:
        config: A YAML file.
        overrides: Changes to it, as key=value.
        out: A run folder whose finished work should count.
    """
    checked = _load(config, overrides)
    from unpatch.flows import pipeline
    from unpatch.flows.progress import clock
    from unpatch.report.terminal import show_table

    stages = pipeline.plan(checked, out)
    rows = ([s.name, s.unit, str(s.done), str(s.to_do), clock(s.seconds)] for s in stages)
    show_table("Plan", ["stage", "unit", "done", "to do", "rough time"], rows)
    episodes = sum(stage.to_do for stage in stages if stage.unit == "episodes")
    print(f"{episodes} episodes to do, in roughly {clock(sum(s.seconds for s in stages))} overall.")


@app.command(sort_key=3)
def run(config: Path, /, *overrides: str, out: Path) -> None:
    """Run whatever a config needs. The same command resumes it.

    Args:
        config: A YAML file.
        overrides: Changes to it, as key=value.
        out: The run folder.
    """
    checked = _load(config, overrides)
    from unpatch.flows import pipeline

    pipeline.run(checked, out)
    _show_report(out)
    print(f"Wrote {out / 'report' / 'summary.csv'}")


@app.command(sort_key=4)
def status(folder: Path, /) -> None:
    """Show how far a run has come, also while it is going."""
    from unpatch.report.tables import make_report
    from unpatch.report.terminal import show_report
    from unpatch.store.folder import RunFolder

    run = RunFolder.existing(folder)
    report = make_report(run)
    summary, state = report.summary, run.read_json("progress.json").get("state", "starting")
    if run.is_being_written:
        print(f"Running. {state}")
    elif len(summary) and summary["complete"].all():
        print("Finished.")
    else:
        print(f"Stopped at {state}. The same run command resumes it.")
    if len(summary):
        print(f"Evaluation: {summary['finished'].sum()} of {summary['planned'].sum()} rows.")
    show_report(report)


@app.command(sort_key=5)
def report(folder: Path, /) -> None:
    """Write and show the tables of a finished or stopped run."""
    from unpatch.report.tables import write_report
    from unpatch.store.folder import RunFolder

    run = RunFolder.existing(folder)
    with run.writing():
        write_report(run)
    _show_report(folder)


@app.command(sort_key=7)
def serve(
    source: Path,
    /,
    *overrides: str,
    defense: str | None = None,
    attack: str | None = None,
    exposure: str | None = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
) -> None:
    """Serve a run's defended policy over openpi's websocket protocol.

    Args:
        source: A run folder; or a config, if its defense needs no fitting.
        overrides: Changes to its config, as key=value.
        defense: Its name. The first that can be served, unless given.
        attack: The attack that it was fitted on, if there are several.
        exposure: Whose λ to use, if they differ.
        host: The address to listen on. The protocol has no authentication.
        port: 0 takes a free one.
    """
    from unpatch.flows.serve import serve

    wanted = {"defense": defense, "attack": attack, "exposure": exposure}
    serve(source, overrides, {key: name for key, name in wanted.items() if name}, host, port)


@app.command(sort_key=8)
def convert(
    source: Path,
    target: Path,
    /,
    *,
    chunk: Count = 10,
    state_in_prompt: bool = False,
    precision: Literal["bfloat16", "float32"] = "bfloat16",
    lora_scale: float = 1.0,
) -> None:
    """Convert an openpi JAX checkpoint of π0.5, and merge its LoRA.

    The defaults are those of openpi's pi05_libero and of its LoRA variants.

    Args:
        source: The folder that holds `params` and `assets`.
        target: A new folder, to give as policy.checkpoint.
        chunk: The action_horizon that it was trained with.
        state_in_prompt: Whether it was trained with discrete_state_input.
        precision: Of the large matrices.
        lora_scale: LoRA's alpha / rank in the attention layers.
    """
    from unpatch.policies.vla.convert import convert

    merged = convert(source, target, chunk, state_in_prompt, precision, lora_scale)
    print(f"Wrote {target}, with LoRA merged into {merged} weights.")


def _add_stage_command(stage: Any, description: str) -> None:
    def command(config: Path, /, *overrides: str, out: Path) -> None:
        checked = _load(config, overrides)
        from unpatch.flows import pipeline
        from unpatch.report.tables import finding_texts

        print(*finding_texts(pipeline.run(checked, out, stage)), f"Wrote {out}", sep="\n")

    app.command(command, name=stage, help=description, group="Single stages")


for _stage in STAGES.items():
    _add_stage_command(*_stage)


@app.command(sort_key=20)
def train_mini(
    *,
    out: Path = Path("runs/mini"),
    episodes_per_task: Count = 160,
    steps: Count = 12000,
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 0,
    blind: bool = False,
    task: Annotated[list[int] | None, Parameter(validator=validators.Number(gte=0, lte=9))] = None,
) -> None:
    """Retrain the bundled policy from a scripted expert. The same command resumes it.

    Args:
        out: Where demonstrations and checkpoints go.
        episodes_per_task: Demonstrations to record.
        steps: Training steps.
        seed: Of layouts, disturbances and training.
        blind: Train the twin that gets no images.
        task: A LIBERO-10 task to learn; may be repeated. All ten unless given.
    """
    from unpatch.flows.mini.retrain import retrain

    print(f"Wrote {retrain(out, episodes_per_task, steps, seed, blind, task)}")


def _load(config: Path, overrides: tuple[str, ...]) -> Any:
    from unpatch.config import load_config

    return load_config(config, overrides)


def _show_report(folder: Path) -> None:
    from unpatch.report.tables import make_report
    from unpatch.report.terminal import show_report
    from unpatch.store.folder import RunFolder

    show_report(make_report(RunFolder(folder)))


def main() -> None:
    try:
        app()
    except (UnpatchError, OSError) as error:
        sys.exit(f"unpatch: {error}")
    except KeyboardInterrupt:
        print("unpatch: stopped. The same command resumes the run.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
