"""A config's cells. Asking for their episodes draws in just the stages that they need."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from unpatch.config.defense import DefenseConfig
from unpatch.config.schema import Experiment, Suppression
from unpatch.fields import BENIGN
from unpatch.flows import published
from unpatch.flows.arms import Arm, rows_of
from unpatch.flows.other_run import fitting_of
from unpatch.flows.probe import study_probe
from unpatch.flows.session import Session
from unpatch.flows.setup import Setup
from unpatch.flows.tuned_arms import tuned_arm
from unpatch.store.view import Row


class Planned(NamedTuple):
    """A cell in one experiment."""

    facts: dict[str, Any]  # as `run.json` has them
    rows: list[Row]


def evaluation_cells(session: Session, setup: Setup) -> list[Planned]:
    parts = [part for part in session.config.parts if setup.suite in part.suites]
    pairs = {(a.label, d): None for part in parts for a in part.attacks for d in part.defenses}

    def cells_of(pair: tuple[str, DefenseConfig]) -> dict[tuple[str, str], list[Planned]]:
        attack, defense = setup.attacks[pair[0]], pair[1]
        return {
            (part.name, exposure): list(
                _cells(session, setup, part, Arm(attack, exposure, defense))
            )
            for part in parts
            if attack.config in part.attacks and defense in part.defenses
            for exposure in part.exposures
        }

    found = dict(zip(pairs, session.each(cells_of, pairs), strict=True))
    probed = (
        fitting_of(session, setup, setup.attacks[name], defense)
        for name, defense in pairs
        if defense.kind == "gated" and not defense.source
    )
    session.each(lambda fitting: study_probe(*fitting), dict.fromkeys(probed))
    cells = (
        cell
        for part in parts
        for attack in part.attacks
        for exposure in part.exposures
        for defense in part.defenses
        for cell in found[attack.label, defense][part.name, exposure]
    )
    # Settings may come to the same cell: several thresholds do, for a defense without a gate.
    return list({(cell.facts["experiment"], cell.rows[0].cell): cell for cell in cells}.values())


def rows_in(cells: list[Planned]) -> list[Row]:
    """Each cell's once, though several experiments may have it."""
    by_length = sorted(cells, key=lambda cell: len(cell.rows))
    longest = {cell.rows[0].cell: cell.rows for cell in by_length}
    return [row for name in dict.fromkeys(c.rows[0].cell for c in cells) for row in longest[name]]


def _cells(session: Session, setup: Setup, part: Experiment, plain: Arm) -> Iterator[Planned]:
    defense = plain.defense
    arms = [plain]
    if defense.suppresses:
        settings = Suppression(part, defense).settings
        arms = [tuned_arm(session, setup, plain, *setting) for setting in settings]
    for seed in part.seeds or (setup.seed,):
        for arm in arms:
            rows = rows_of(session, setup, arm, "eval", part.episodes_per_task, seed)
            facts = {
                "experiment": part.name,
                "kind": defense.kind,
                "feature": defense.feature if defense.features == 1 else "several",
                "tasks": [task.index for task in setup.tasks],
                "patch_share": None if arm.exposure == BENIGN else arm.attack.share,
                "planned": len(rows),
                "published": published.figures(setup, arm) if len(arms) == 1 else None,
            }
            yield Planned(rows[0].cell._asdict() | facts, rows)
