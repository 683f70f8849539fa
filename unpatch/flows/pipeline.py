"""The order of a run: check the input, claim the folder, do the stages, write the report."""

import importlib.metadata
import itertools
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Literal, get_args

from unpatch.actors.cluster import check_address
from unpatch.config import Config
from unpatch.config.defense import THE_PAPERS
from unpatch.episode import SIMULATOR_PACKAGES
from unpatch.errors import UnpatchError
from unpatch.flows.attack import patch
from unpatch.flows.bench import Bench
from unpatch.flows.cells import evaluation_cells, rows_in
from unpatch.flows.collect import feature_rollouts, probe_rollouts, sae_rollouts
from unpatch.flows.feature import feature
from unpatch.flows.patches import Attack
from unpatch.flows.planner import Planner, Stage
from unpatch.flows.probe import probe
from unpatch.flows.runner import Runner
from unpatch.flows.session import recipe_key
from unpatch.report.tables import Report, make_report
from unpatch.report.writing import remove_report, write_report
from unpatch.sim.assets import find_assets
from unpatch.store.artefacts import make_artefact
from unpatch.store.folder import RunFolder, Where

Until = Literal["attack", "collect", "fit", "tune", "evaluate"]
RECORDED_VERSIONS = ("unpatch", *SIMULATOR_PACKAGES, "torch", "ray", "optuna")


def plan(config: Config, benches: list[Bench], out: Where | None) -> list[Stage]:
    with tempfile.TemporaryDirectory() as empty:
        planner = Planner(config, RunFolder(out or empty))
        for bench in benches:
            planner.rollouts("evaluate", bench, rows_in(evaluation_cells(planner, bench)))
    return planner.stages


def run(
    config: Config, benches: list[Bench], out: Where, until: Until, address: str | None
) -> Report:
    if until not in get_args(Until):
        raise UnpatchError(f"until: '{until}' is not one of {', '.join(get_args(Until))}.")
    folder = RunFolder(out)
    if address:
        check_address(address)
    if config.assets or not address:  # a cluster's nodes check their own
        find_assets(config.assets)
    with folder.writing():
        with Runner(config, folder, address) as runner:
            record = _begin(runner, benches)
            if until in ("tune", "evaluate"):
                _sweep(runner, benches, record, evaluate=until == "evaluate")
            else:
                _by_policy(runner, benches, lambda bench: _prepare(runner, bench, until))
        report = make_report(folder)
        if until != "evaluate":
            return report._replace(findings=_findings(runner))
        write_report(folder, report)
    if runner.ledger.given_up:
        raise runner.incompleteness()
    return report


def _by_policy[T](runner: Runner, benches: list[Bench], stage: Callable[[Bench], T]) -> list[T]:
    """A policy's suites and seeds go side by side, but only one model is loaded at a time."""
    groups = itertools.groupby(benches, lambda bench: bench.label)
    return [result for _, group in groups for result in runner.each(stage, group)]


def _sweep(runner: Runner, benches: list[Bench], record: dict[str, Any], evaluate: bool) -> None:
    planned = _by_policy(runner, benches, lambda bench: evaluation_cells(runner, bench))
    rows = {bench: rows_in(cells) for bench, cells in zip(benches, planned, strict=True)}
    order = [part.name for part in runner.config.parts]
    cells = [cell.facts for own in planned for cell in own]
    cells.sort(key=lambda cell: order.index(cell["experiment"]))
    # Before evaluating, so that rows from before a patch or probe was remade never count.
    runner.ledger.view.keep_only(itertools.chain(runner.ledger.rows, *rows.values()))
    runner.folder.write_json("run.json", record | {"cells": cells, "findings": _findings(runner)})
    if evaluate:
        _by_policy(runner, benches, lambda bench: runner.rollouts("evaluate", bench, rows[bench]))


def _findings(runner: Runner) -> list[dict[str, Any]]:
    """In an order that does not depend on which stage finished first."""
    topics = ["policy", "patch", "fine-tuning", "repair", "feature", "probe", "tuning"]
    attacks = [None, *(attack.label for attack in runner.config.attacks)]

    def place(f: dict[str, Any]) -> tuple:
        topic = topics.index(f["about"].split()[0]), attacks.index(f.get("attack"))
        return f["policy"], f["suite"], f["seed"], *topic, f["text"], f.get("layer", 0), str(f)

    return list({place(f): f for f in sorted(runner.findings, key=place)}.values())


def _prepare(runner: Runner, bench: Bench, until: Until) -> None:
    def stages(attack: Attack) -> None:
        patch(runner, bench, attack)
        if until != "attack":
            sae_rollouts(runner, bench)
            feature_rollouts(runner, bench, attack)
            probe_rollouts(runner, bench, attack)
        if until == "fit":
            feature(runner, bench, attack, THE_PAPERS)
            probe(runner, bench, attack)

    runner.each(stages, bench.attacks.values())


def _begin(runner: Runner, benches: list[Bench]) -> dict[str, Any]:
    """Takes another config's results out of sight. They stay in the cache."""
    folder, config = runner.folder, runner.config
    settings = config.model_dump(
        mode="json", exclude={"workers", "assets", "hung_after", "renderer"}
    )
    settings["attacks"] = {
        bench.label: [
            attack.config.model_dump(mode="json", exclude_none=True)
            | (asdict(attack.recipe) if attack.recipe else {})
            for attack in bench.attacks.values()
        ]
        for bench in benches
    }
    patches = [
        attack.pixels is not None and make_artefact({"pixels": attack.pixels}).digest
        for bench in benches
        for attack in bench.attacks.values()
    ]
    experiment = recipe_key(settings, [bench.rig.key for bench in benches], patches)
    record = folder.record
    (folder.path / "errors").delete()
    if record.get("experiment") != experiment:
        # In this order, so that a crash in between cannot pair one config with another's rows.
        (folder.path / "run.json").delete()
        remove_report(folder)
        runner.ledger.view.keep_only([])
        versions = {name: importlib.metadata.version(name) for name in RECORDED_VERSIONS}
        record = {"experiment": experiment, "config": settings, "versions": versions}
    record["given"] = config.model_dump(mode="json", exclude_unset=True, by_alias=True)
    record["views"] = {bench.label: asdict(bench.rig.view) for bench in benches}
    folder.write_json("run.json", record)

    for bench in benches:
        notes, known = list(bench.policy.notes), bench.policy.trained_on
        if known and any(task.index not in known.get(task.suite, ()) for task in bench.tasks):
            notes.append(f"{bench.label} was not trained on all these tasks.")
        for note in notes:
            runner.found(bench, note, about="policy")
    return record
