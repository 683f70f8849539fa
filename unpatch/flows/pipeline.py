"""The order of a run: check the input, claim the folder, do the stages, write the report."""

import itertools
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, get_args

from unpatch.actors.cluster import check_address
from unpatch.config import Config
from unpatch.errors import UnpatchError
from unpatch.findings import Note, in_order
from unpatch.flows.cells import evaluation_cells, rows_in
from unpatch.flows.context import RunContext
from unpatch.flows.early_stages import prepare
from unpatch.flows.planner import Planner, Stage
from unpatch.flows.record import LASTING, description, record_sources
from unpatch.flows.runner import Runner
from unpatch.flows.setup import Setup
from unpatch.report.files import remove_report
from unpatch.sim.assets import find_assets
from unpatch.store.folder import RunFolder, Where

if TYPE_CHECKING:
    from unpatch.report.tables import Report

Until = Literal["attack", "collect", "fit", "tune", "evaluate"]


def plan(config: Config, setups: list[Setup], out: Where | None) -> list[Stage]:
    with tempfile.TemporaryDirectory() as empty:
        planner = Planner(config, RunFolder(empty if out is None else out))
        for setup in setups:
            planner.rollouts("evaluate", setup, rows_in(evaluation_cells(planner, setup)))
    return planner.stages


def run(
    config: Config,
    setups: list[Setup],
    out: Where,
    until: Until,
    address: str | None,
    in_process: bool = False,
) -> Report:
    if in_process and address is not None:
        raise UnpatchError(
            "A run in this process uses no cluster. Give --in-process or --address "
            "(`in_process` or `address` in Python), not both."
        )
    if until not in get_args(Until):
        raise UnpatchError(f"until: '{until}' is not one of {', '.join(get_args(Until))}.")
    folder = RunFolder(out)
    if address is not None:
        check_address(address)
    if config.assets or not address:  # a cluster's nodes check their own
        find_assets(config.assets)
    with folder.writing():
        with Runner(config, folder, address, in_process) as runner:
            _begin(runner, setups)
            # A single stage leaves earlier results in sight until it has cells to replace them.
            if until == "evaluate" or "cells" not in folder.record:
                _adopt(runner, setups)
            if early := until not in ("tune", "evaluate"):
                _by_policy(runner, setups, lambda setup: prepare(runner, setup, until))
            if has_cells := not early or _is_tuned(runner, setups):
                _sweep(runner, setups, evaluate=until == "evaluate")
            elif "cells" not in folder.record:
                folder.update_record(**_found(runner))
        # These take a while to import, which should not delay the workers' start.
        from unpatch.report.tables import make_report, report_of
        from unpatch.report.writing import write_report

        report = make_report(folder) if has_cells else report_of([], {}, _found(runner))
        if until == "evaluate" or report.summary["episodes"].any():
            write_report(folder, report)
        if until != "evaluate":
            folder.write_json("progress.json", {"finished": until})
    if runner.writer.given_up:
        raise runner.incompleteness()
    return report


def _by_policy[T](runner: Runner, setups: list[Setup], stage: Callable[[Setup], T]) -> list[T]:
    """A policy's suites and seeds go side by side, but only one model is loaded at a time."""
    groups = itertools.groupby(setups, lambda setup: setup.label)
    return [result for _, group in groups for result in runner.each(stage, group)]


def _sweep(runner: Runner, setups: list[Setup], evaluate: bool) -> None:
    planned = _by_policy(runner, setups, lambda setup: evaluation_cells(runner, setup))
    rows = {setup: rows_in(cells) for setup, cells in zip(setups, planned, strict=True)}
    order = [part.name for part in runner.config.parts]
    cells = [cell.facts for cells in planned for cell in cells]
    cells.sort(key=lambda cell: order.index(cell["experiment"]))
    if not evaluate:
        _adopt(runner, setups)
    # This comes first, so that rows from before a patch or a fit was remade never count.
    runner.writer.view.keep_only(wanted := [*itertools.chain(runner.writer.rows, *rows.values())])
    runner.folder.update_record(cells=cells, **_found(runner))
    if evaluate and len(setups) == 1:
        runner.rollouts("evaluate", setups[0], rows[setups[0]], is_last=True)
    elif evaluate:
        _by_policy(runner, setups, lambda setup: runner.rollouts("evaluate", setup, rows[setup]))
    else:
        runner.writer.view.show(row for row in wanted if row.episode in runner.cache)


def _is_tuned(runner: Runner, setups: list[Setup]) -> bool:
    """Whether all that comes before evaluation is done, so that the cells are known."""
    planner = Planner(runner.config, runner.folder)
    for setup in setups:
        evaluation_cells(planner, setup)
    return not any(stage.to_do for stage in planner.stages)


def _found(runner: Runner) -> dict[str, Any]:
    """What the stages found and made, in an order that does not depend on their timing."""
    findings = in_order(runner.findings, (attack.label for attack in runner.config.attacks))
    artefacts = sorted({tuple(entry.items()) for entry in runner.named_artefacts})
    return {"findings": [f.stored() for f in findings], "artefacts": list(map(dict, artefacts))}


def _adopt(runner: Runner, setups: list[Setup]) -> None:
    """Makes the folder this config's. Another config's results stay only in the cache."""
    folder = runner.folder
    before, now = folder.record, description(runner.config, setups)
    if before.get("experiment") != now["experiment"]:
        # In this order, so that a crash in between cannot pair one config with another's rows.
        folder.write_json("run.json", {key: before[key] for key in LASTING if key in before})
        remove_report(folder)
        runner.writer.view.keep_only([])
    folder.update_record(**now, folder=str(folder.path))


def _begin(runner: Runner, setups: list[Setup]) -> None:
    runner.folder.forget_errors()
    (runner.folder.path / "progress.json").delete()
    record_sources(runner.folder, setups)
    for setup in setups:
        context = RunContext(runner, setup)
        notes, known = list(setup.policy.notes), setup.policy.trained_on
        if known and any(task.index not in known.get(task.suite, ()) for task in setup.tasks):
            notes.append(f"{setup.label} was not trained on all these tasks.")
        for note in notes:
            context.note(Note(text=note))
        for attack in setup.attacks.values():
            if not attack.recipe and attack.entry.needs_outside_files():
                context.patch(attack)  # keeps a copy, so that the folder opens without them
