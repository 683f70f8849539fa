"""The order of a run: check the input, claim the folder, do the stages, write the report."""

import itertools
import tempfile
from collections.abc import Callable
from typing import Any, Literal, get_args

from unpatch.actors.cluster import check_address
from unpatch.config import Config
from unpatch.errors import UnpatchError
from unpatch.flows.attack import patch
from unpatch.flows.bench import Bench
from unpatch.flows.cells import evaluation_cells, rows_in
from unpatch.flows.early_stages import prepare
from unpatch.flows.planner import Planner, Stage
from unpatch.flows.record import LASTING, description, record_sources
from unpatch.flows.runner import Runner
from unpatch.report.files import remove_report
from unpatch.report.tables import Report, make_report, report_of
from unpatch.report.writing import write_report
from unpatch.sim.assets import find_assets
from unpatch.store.folder import RunFolder, Where

Until = Literal["attack", "collect", "fit", "tune", "evaluate"]


def plan(config: Config, benches: list[Bench], out: Where | None) -> list[Stage]:
    with tempfile.TemporaryDirectory() as empty:
        planner = Planner(config, RunFolder(empty if out is None else out))
        for bench in benches:
            planner.rollouts("evaluate", bench, rows_in(evaluation_cells(planner, bench)))
    return planner.stages


def run(
    config: Config, benches: list[Bench], out: Where, until: Until, address: str | None
) -> Report:
    if until not in get_args(Until):
        raise UnpatchError(f"until: '{until}' is not one of {', '.join(get_args(Until))}.")
    folder = RunFolder(out)
    if address is not None:
        check_address(address)
    if config.assets or not address:  # a cluster's nodes check their own
        find_assets(config.assets)
    with folder.writing():
        with Runner(config, folder, address) as runner:
            _begin(runner, benches)
            # A single stage leaves earlier results in sight until it has cells to replace them.
            if until == "evaluate" or "cells" not in folder.record:
                _adopt(runner, benches)
            if early := until not in ("tune", "evaluate"):
                _by_policy(runner, benches, lambda bench: prepare(runner, bench, until))
            if has_cells := not early or _is_tuned(runner, benches):
                _sweep(runner, benches, evaluate=until == "evaluate")
            elif "cells" not in folder.record:
                folder.update_record(findings=_findings(runner))
        report = (
            make_report(folder) if has_cells else report_of([], {}, {"findings": _findings(runner)})
        )
        if until == "evaluate" or report.summary["episodes"].any():
            write_report(folder, report)
        if until != "evaluate":
            folder.write_json("progress.json", {"finished": until})
    if runner.ledger.given_up:
        raise runner.incompleteness()
    return report


def _by_policy[T](runner: Runner, benches: list[Bench], stage: Callable[[Bench], T]) -> list[T]:
    """A policy's suites and seeds go side by side, but only one model is loaded at a time."""
    groups = itertools.groupby(benches, lambda bench: bench.label)
    return [result for _, group in groups for result in runner.each(stage, group)]


def _sweep(runner: Runner, benches: list[Bench], evaluate: bool) -> None:
    planned = _by_policy(runner, benches, lambda bench: evaluation_cells(runner, bench))
    rows = {bench: rows_in(cells) for bench, cells in zip(benches, planned, strict=True)}
    order = [part.name for part in runner.config.parts]
    cells = [cell.facts for own in planned for cell in own]
    cells.sort(key=lambda cell: order.index(cell["experiment"]))
    if not evaluate:
        _adopt(runner, benches)
    # Before evaluating, so that rows from before a patch or probe was remade never count.
    runner.ledger.view.keep_only(wanted := [*itertools.chain(runner.ledger.rows, *rows.values())])
    runner.folder.update_record(cells=cells, findings=_findings(runner))
    if evaluate:
        _by_policy(runner, benches, lambda bench: runner.rollouts("evaluate", bench, rows[bench]))
    else:
        runner.ledger.view.show(row for row in wanted if row.episode in runner.cache)


def _is_tuned(runner: Runner, benches: list[Bench]) -> bool:
    """Whether all that comes before evaluation is done, so that the cells are known."""
    planner = Planner(runner.config, runner.folder)
    for bench in benches:
        evaluation_cells(planner, bench)
    return not any(stage.to_do for stage in planner.stages)


def _findings(runner: Runner) -> list[dict[str, Any]]:
    """In an order that does not depend on which stage finished first."""
    topics = ["policy", "patch", "fine-tuning", "repair", "feature", "probe", "tuning"]
    attacks = [None, *(attack.label for attack in runner.config.attacks)]

    def place(f: dict[str, Any]) -> tuple:
        topic = topics.index(f["about"].split()[0]), attacks.index(f.get("attack"))
        return f["policy"], f["suite"], f["seed"], *topic, f["text"], f.get("layer", 0), str(f)

    return list({place(f): f for f in sorted(runner.findings, key=place)}.values())


def _adopt(runner: Runner, benches: list[Bench]) -> None:
    """Makes the folder this config's. Another config's results stay only in the cache."""
    folder = runner.folder
    before, now = folder.record, description(runner.config, benches)
    if before.get("experiment") != now["experiment"]:
        # In this order, so that a crash in between cannot pair one config with another's rows.
        folder.write_json("run.json", {key: before[key] for key in LASTING if key in before})
        remove_report(folder)
        runner.ledger.view.keep_only([])
    folder.update_record(**now, folder=str(folder.path))


def _begin(runner: Runner, benches: list[Bench]) -> None:
    runner.folder.forget_errors()
    (runner.folder.path / "progress.json").delete()
    record_sources(runner.folder, benches)
    for bench in benches:
        notes, known = list(bench.policy.notes), bench.policy.trained_on
        if known and any(task.index not in known.get(task.suite, ()) for task in bench.tasks):
            notes.append(f"{bench.label} was not trained on all these tasks.")
        for note in notes:
            runner.found(bench, note, about="policy")
        for attack in bench.attacks.values():
            if attack.config.file:  # keeps a copy, so that the folder opens without the file
                patch(runner, bench, attack)
