"""Rollouts that record activations. Each purpose has layouts of its own."""

from unpatch.config.schema import BENIGN
from unpatch.episode import Episode
from unpatch.flows.attack import exposure
from unpatch.flows.bench import Attack, Bench
from unpatch.flows.session import Session, once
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
    rows = []
    for number, start in bench.starts(split, per_task):
        shown = exposure(session, bench, attack, cell.exposure, start)
        rows.append(Row(cell, number, Episode(bench.rig, start, shown, records="activations")))
    return rows
