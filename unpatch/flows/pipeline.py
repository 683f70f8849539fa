"""The order of a run: check the input, claim the folder, do the stages, write the report."""

import contextlib
import importlib.metadata
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from unpatch.config import Config, load_config
from unpatch.errors import UnpatchError
from unpatch.flows.attack import patch
from unpatch.flows.bench import Bench, resolve
from unpatch.flows.cells import evaluation_rows
from unpatch.flows.collect import feature_rollouts, probe_rollouts, sae_rollouts
from unpatch.flows.feature import feature
from unpatch.flows.planner import Planner, Stage
from unpatch.flows.probe import probe
from unpatch.flows.runner import Runner
from unpatch.flows.session import recipe_key
from unpatch.report.tables import REPORT_FILES, write_report
from unpatch.sim.assets import find_assets
from unpatch.store.artefacts import make_artefact
from unpatch.store.folder import RunFolder

Until = Literal["attack", "collect", "fit", "tune", "evaluate"]
RECORDED_VERSIONS = ("unpatch", "hf-libero", "robosuite", "mujoco", "torch", "ray", "optuna")


def plan(config: Config, out: Path | None) -> list[Stage]:
    benches = resolve(config)
    with tempfile.TemporaryDirectory() as empty:
        planner = Planner(config, RunFolder(out or Path(empty)))
        for bench in benches:
            planner.rollouts("evaluate", bench, evaluation_rows(planner, bench))
    return planner.stages


def run(config: Config, out: Path, until: Until = "evaluate") -> list[dict[str, Any]]:
    """Returns what the stages found."""
    if until not in get_args(Until):
        raise UnpatchError(f"until: '{until}' is not one of {', '.join(get_args(Until))}.")
    benches, folder = resolve(config), RunFolder(out)
    assets = find_assets(config.assets)
    with folder.writing(), contextlib.ExitStack() as cleanup:
        runner = Runner(config, folder, assets, cleanup)
        record = _begin(runner, benches)
        for bench in benches:
            for note in bench.policy.notes:
                runner.found(bench, note, about="policy")
            known = bench.policy.trained_on
            if known and any(task.index not in known.get(task.suite, ()) for task in bench.tasks):
                runner.found(
                    bench, f"{bench.label} was not trained on all these tasks.", about="policy"
                )
        if until in ("tune", "evaluate"):
            _sweep(runner, benches, record, evaluate=until == "evaluate")
        else:
            for bench in benches:
                _prepare(runner, bench, until)
    return runner.findings


def config_of(folder: RunFolder, overrides: Sequence[str] = ()) -> Config:
    """The config that was last run in a folder."""
    record = folder.read_json("run.json")
    if "given" not in record:
        raise UnpatchError(
            f"{folder.path} does not hold its config. Run the same `unpatch run` command again, "
            "which repeats no work."
        )
    return load_config(record["given"], overrides)


def _sweep(runner: Runner, benches: list[Bench], record: dict[str, Any], evaluate: bool) -> None:
    rows = {bench: evaluation_rows(runner, bench) for bench in benches}
    cells = [
        vars(cell) | {"tasks": [task.index for task in bench.tasks], "planned": count}
        for bench in benches
        for cell, count in Counter(row.cell for row in rows[bench]).items()
    ]
    # Before evaluating, so that rows from before a patch or probe was remade never count.
    runner.view.keep_only(runner.rows + [row for bench in benches for row in rows[bench]])
    runner.folder.write_json("run.json", record | {"cells": cells, "findings": runner.findings})
    if evaluate:
        for bench in benches:
            runner.rollouts("evaluate", bench, rows[bench])
        write_report(runner.folder)
        if runner.incomplete:
            raise runner.incompleteness()


def _prepare(runner: Runner, bench: Bench, until: Until) -> None:
    for attack in bench.attacks.values():
        patch(runner, bench, attack)
        if until != "attack":
            sae_rollouts(runner, bench)
            feature_rollouts(runner, bench, attack)
            probe_rollouts(runner, bench, attack)
        if until == "fit":
            feature(runner, bench, attack, None)
            probe(runner, bench, attack)


def _begin(runner: Runner, benches: list[Bench]) -> dict[str, Any]:
    """Takes another config's results out of sight. They stay in the cache."""
    folder = runner.folder
    settings = runner.config.model_dump(mode="json", exclude={"workers", "assets", "attacks"})
    settings["attacks"] = {
        bench.label: [attack.config.model_dump(mode="json") for attack in bench.attacks.values()]
        for bench in benches
    }
    patches = [
        attack.pixels is not None and make_artefact({"pixels": attack.pixels}).digest
        for bench in benches
        for attack in bench.attacks.values()
    ]
    experiment = recipe_key(settings, [bench.rig.key for bench in benches], patches)
    record = folder.read_json("run.json")
    shutil.rmtree(folder.path / "errors", ignore_errors=True)
    if record.get("experiment") != experiment or not folder.episodes.exists():
        # In this order, so that a crash in between cannot pair one config with another's rows.
        (folder.path / "run.json").unlink(missing_ok=True)
        for name in REPORT_FILES:
            (folder.report / name).unlink(missing_ok=True)
        runner.view.keep_only([])
        versions = {name: importlib.metadata.version(name) for name in RECORDED_VERSIONS}
        record = {"experiment": experiment, "config": settings, "versions": versions}
    record["given"] = runner.config.model_dump(mode="json", exclude_unset=True, by_alias=True)
    folder.write_json("run.json", record)
    return record
