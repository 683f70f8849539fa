"""A config's cells. Asking for their episodes draws in just the stages that they need."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from unpatch.defenses.base import Defense
from unpatch.defenses.family import Experiment
from unpatch.fields import BENIGN
from unpatch.flows import published
from unpatch.flows.arms import Arm, rows_of, tuned_arm
from unpatch.flows.context import RunContext
from unpatch.flows.session import Session
from unpatch.flows.setup import Setup
from unpatch.store.view import Row


class Planned(NamedTuple):
    """A cell in one experiment."""

    facts: dict[str, Any]  # as `run.json` has them
    rows: list[Row]


def evaluation_cells(session: Session, setup: Setup) -> list[Planned]:
    context = RunContext(session, setup)
    parts = [part for part in session.config.parts if setup.suite in part.suites]
    pairs = {(a.label, d): None for part in parts for a in part.attacks for d in part.defenses}

    def cells_of(pair: tuple[str, Defense]) -> dict[tuple[str, str], list[Planned]]:
        attack, defense = setup.attacks[pair[0]], pair[1]
        cells = {
            (part.name, exposure): list(_cells(context, part, Arm(attack, exposure, defense)))
            for part in parts
            if attack.entry in part.attacks and defense in part.defenses
            for exposure in part.exposures
        }
        if not defense.source:
            defense.examine(*context.fitting(defense, attack))
        return cells

    found = dict(zip(pairs, session.each(cells_of, pairs), strict=True))
    cells = (
        cell
        for part in parts
        for attack in part.attacks
        for exposure in part.exposures
        for defense in part.defenses
        for cell in found[attack.label, defense][part.name, exposure]
    )
    # Variants may come to the same cell, as several thresholds do for a defense without a gate.
    return list({(cell.facts["experiment"], cell.rows[0].cell): cell for cell in cells}.values())


def rows_in(cells: list[Planned]) -> list[Row]:
    """The rows of each cell once, though several experiments may have the cell."""
    by_length = sorted(cells, key=lambda cell: len(cell.rows))
    longest = {cell.rows[0].cell: cell.rows for cell in by_length}
    return [row for name in dict.fromkeys(c.rows[0].cell for c in cells) for row in longest[name]]


def _cells(context: RunContext, part: Experiment, given: Arm) -> Iterator[Planned]:
    attack, exposure, defense = given
    arms = [tuned_arm(context, attack, exposure, variant) for variant in defense.variants(part)]
    sweeps = {
        role: {"name": method.entry_name, "values": method.swept}
        for role, method in (("attack", attack.entry), ("defense", defense))
        if method.swept
    }
    for seed in part.seeds or (context.seed,):
        for arm in arms:
            rows = rows_of(context, arm, "eval", part.episodes_per_task, seed)
            cell = rows[0].cell
            facts = {
                "experiment": part.name,
                **arm.defense.facts(),
                "sweeps": {role: s for role, s in sweeps.items() if getattr(cell, role) != "none"},
                "tasks": [task.index for task in context.tasks],
                "patch_share": None if exposure == BENIGN else attack.share,
                "planned": len(rows),
                "published": published.figures(context.setup, given) if len(arms) == 1 else None,
            }
            yield Planned(cell._asdict() | facts, rows)
