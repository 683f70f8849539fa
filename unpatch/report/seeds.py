"""Sums up a cell over seeds, for the main table and the curves."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import pandas as pd

from unpatch.report.cells import Cell, grouped


class Success(NamedTuple):
    """The success of one cell over one or more seeds.

    `low` and `high` are the exact 95% interval if `seeds` is 1, and otherwise the lowest and the
    highest seed's rate. Seeds share their starts, so their episodes give no joint interval.
    """

    rate: float
    low: float
    high: float
    seeds: int  # those that have episodes and repeat no other seed
    episodes: int
    planned: int
    complete: bool


def over_seeds(cells: Sequence[Cell]) -> Success:
    """Takes the same cell under each seed. A seed that repeats another counts once."""
    distinct = {
        cell["seed"] if pd.isna(cell["same_as_seed"]) else cell["same_as_seed"]: cell
        for cell in sorted(cells, key=lambda cell: cell["episodes"])
    }.values()
    episodes, successes, planned = (
        sum(cell[key] for cell in distinct) for key in ("episodes", "successes", "planned")
    )
    begun = [cell for cell in distinct if cell["episodes"]]
    rates = [cell["success_rate"] for cell in begun] or [math.nan]
    ends = (begun[0]["ci_low"], begun[0]["ci_high"]) if len(begun) == 1 else rates
    rate = successes / episodes if episodes else math.nan
    complete = all(cell["complete"] for cell in cells)
    return Success(rate, min(ends), max(ends), len(begun), episodes, planned, complete)


def seed_groups(
    cells: Sequence[Cell], place: Callable[[Cell], Hashable]
) -> dict[tuple[int, ...], list[Cell]]:
    """Groups the seeds that have cells at the same places, with as many episodes planned.

    Only such seeds are averaged, so that a mean is never compared with one over other seeds.
    """
    alike = defaultdict(list)
    for seed, of_seed in grouped(cells, lambda cell: cell["seed"]).items():
        alike[frozenset((place(cell), cell["planned"]) for cell in of_seed)].append(seed)
    return {
        tuple(sorted(seeds)): [cell for cell in cells if cell["seed"] in seeds]
        for seeds in alike.values()
    }


def seeds_label(seeds: Sequence[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"
