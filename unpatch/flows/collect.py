"""Rollouts that record activations. Each purpose has layouts of its own."""

from unpatch.episode import Episode
from unpatch.fields import BENIGN
from unpatch.flows.attack import exposed_starts
from unpatch.flows.patches import Attack
from unpatch.flows.session import Session, once
from unpatch.flows.setup import Setup
from unpatch.kernels.probe import split_pairs
from unpatch.kernels.seeds import Split
from unpatch.store.view import Row


@once
def sae_rollouts(session: Session, setup: Setup) -> list[Row]:
    rows = _clean(setup, "sae", session.config.sae.rollouts_per_task)
    session.rollouts("collect for SAEs", setup, rows)
    return rows


@once
def feature_rollouts(session: Session, setup: Setup, attack: Attack) -> list[Row]:
    config = session.config.feature
    rows = _attacked(session, setup, attack, "feature", config.rollouts_per_task, config.intervals)
    session.rollouts("collect for feature", setup, rows)
    return rows


@once
def probe_rollouts(session: Session, setup: Setup, attack: Attack) -> list[Row]:
    """A clean and an attacked rollout from each start."""
    config = session.config.probe
    rows = _clean(setup, "probe", config.pairs_per_task)
    rows += _attacked(session, setup, attack, "probe", config.pairs_per_task, config.intervals)
    session.rollouts("collect for probe", setup, rows)
    return rows


@once
def probe_test_rollouts(session: Session, setup: Setup, attack: Attack) -> list[Row]:
    """Those of the probe's test split, under a patch that it may never have seen."""
    config = session.config.probe
    rows = _clean(setup, "probe", config.pairs_per_task)
    rows += _attacked(session, setup, attack, "probe", config.pairs_per_task, config.intervals)
    rows = [row for row in rows if row.number in split_pairs(config.pairs_per_task)[2]]
    session.rollouts("test probe", setup, rows)
    return rows


def _clean(setup: Setup, split: Split, per_task: int) -> list[Row]:
    return [
        Row(
            setup.cell(split, exposure=BENIGN),
            number,
            Episode(setup.loop, start, records="activations"),
        )
        for number, start in setup.starts(split, per_task)
    ]


def _attacked(
    session: Session, setup: Setup, attack: Attack, split: Split, per_task: int, intervals: int
) -> list[Row]:
    cell = setup.cell(split, attack=attack.config.label, exposure=str(intervals))
    return [
        Row(cell, number, Episode(setup.loop, start, shown, records="activations"))
        for number, start, shown in exposed_starts(
            session, setup, attack, cell.exposure, split, per_task
        )
    ]
