"""Rollouts that record activations. Each purpose has layouts of its own."""

from unpatch.config.fields import BENIGN
from unpatch.episode import Episode
from unpatch.flows.attack import exposed_starts
from unpatch.flows.bench import Bench
from unpatch.flows.patches import Attack
from unpatch.flows.session import Session, once
from unpatch.kernels.probe import split_pairs
from unpatch.kernels.seeds import Split
from unpatch.store.view import Row


@once
def sae_rollouts(session: Session, bench: Bench) -> list[Row]:
    rows = _clean(bench, "sae", session.config.sae.rollouts_per_task)
    session.rollouts("collect for SAEs", bench, rows)
    return rows


@once
def feature_rollouts(session: Session, bench: Bench, attack: Attack) -> list[Row]:
    config = session.config.feature
    rows = _attacked(session, bench, attack, "feature", config.rollouts_per_task, config.intervals)
    session.rollouts("collect for feature", bench, rows)
    return rows


@once
def probe_rollouts(session: Session, bench: Bench, attack: Attack) -> list[Row]:
    """A clean and an attacked rollout from each start."""
    config = session.config.probe
    rows = _clean(bench, "probe", config.pairs_per_task)
    rows += _attacked(session, bench, attack, "probe", config.pairs_per_task, config.intervals)
    session.rollouts("collect for probe", bench, rows)
    return rows


@once
def probe_test_rollouts(session: Session, bench: Bench, attack: Attack) -> list[Row]:
    """Those of the probe's test split, under a patch that it may never have seen."""
    config = session.config.probe
    rows = _clean(bench, "probe", config.pairs_per_task)
    rows += _attacked(session, bench, attack, "probe", config.pairs_per_task, config.intervals)
    rows = [row for row in rows if row.number in split_pairs(config.pairs_per_task)[2]]
    session.rollouts("test probe", bench, rows)
    return rows


def _clean(bench: Bench, split: Split, per_task: int) -> list[Row]:
    return [
        Row(
            bench.cell(split, exposure=BENIGN),
            number,
            Episode(bench.rig, start, records="activations"),
        )
        for number, start in bench.starts(split, per_task)
    ]


def _attacked(
    session: Session, bench: Bench, attack: Attack, split: Split, per_task: int, intervals: int
) -> list[Row]:
    cell = bench.cell(split, attack=attack.config.label, exposure=str(intervals))
    return [
        Row(cell, number, Episode(bench.rig, start, shown, records="activations"))
        for number, start, shown in exposed_starts(
            session, bench, attack, cell.exposure, split, per_task
        )
    ]
