"""Every interval of the report covers the truth 95% of the time, from two starts up."""

import itertools
import math
import re

import numpy as np
import pytest
from scipy import stats

from unpatch.kernels.paired import recovered_share
from unpatch.report.results import COUNTS, Result
from unpatch.report.tables import report_of
from unpatch.wording import interval

RUNS, ARMS = 200, [("benign", "none"), ("10", "none"), ("10", "jpeg")]
# Below this, 200 runs would show at p < 0.001 that an interval covers less than 95%.
FEWEST_COVERED = stats.binom.ppf(0.001, RUNS, 0.95)
# Success without a patch, under attack, and defended: for each of two tasks.
TRUTHS = {
    "all is recovered": [[1, 1], [0, 0], [1, 1]],
    "nothing is": [[1, 1], [0, 0], [0, 0]],
    "nearly all is": [[1, 1], [0, 0], [0.9, 0.9]],
    "a weak attack": [[0.95, 0.95], [0.75, 0.85], [0.9, 0.85]],
    "unlike tasks": [[1, 0.6], [0.1, 0.4], [0.9, 0.2]],
    "a harmful defense": [[0.9, 0.9], [0.4, 0.4], [0.05, 0.15]],
}


def simulated(rates, starts, shared_luck):
    """The report of many runs, each under a seed of its own."""
    random, results = np.random.RandomState(starts), []
    numbers = itertools.count()
    for seed in range(RUNS):
        luck = np.where(
            random.rand(3, starts) < shared_luck, random.rand(starts), random.rand(3, starts)
        )
        for (exposure, defense), success in zip(
            ARMS, luck < np.tile(rates, starts // 2), strict=True
        ):
            cell = {"policy": "mini", "suite": "libero_10", "seed": seed, "attack": "noise"}
            cell |= {"exposure": exposure, "defense": defense, "kind": defense, "strength": 0.0}
            cell["detects"] = False
            cell |= {"threshold": None, "published": None, "tasks": [0, 1], "planned": starts}
            episodes, counts = (
                np.fromiter(numbers, int, starts),
                np.zeros((starts, len(COUNTS)), int),
            )
            results.append(Result(cell, success, episodes, counts, starts))
    return report_of(results, {}, {})


@pytest.mark.parametrize(("starts", "shared_luck"), [(2, 0), (6, 1), (20, 0.7), (60, 0)])
@pytest.mark.parametrize("truth", TRUTHS)
def test_each_interval_covers(truth, starts, shared_luck):
    by_task = np.array(TRUTHS[truth])
    report = simulated(by_task, starts, shared_luck)
    clean, attacked, defended = by_task.mean(1)
    true_values = {  # of a run's rows
        ("summary", "ci"): by_task.mean(1),
        ("tasks", "ci"): by_task.ravel(),
        ("comparisons", "recovered"): [math.nan, (defended - attacked) / (clean - attacked)],
    }
    columns = [
        (name, c) for name, table in vars(report).items() for c in getattr(table, "columns", ())
    ]
    assert {(name, c[:-4]) for name, c in columns if c.endswith("_low")} == set(true_values)
    for (name, stem), true in true_values.items():
        table = getattr(report, name)
        low, high = (table[f"{stem}_{end}"].to_numpy().reshape(RUNS, -1) for end in ("low", "high"))
        assert not (low >= high).any()
        missed = (low > np.add(true, 1e-9)) | (
            high < np.add(true, -1e-9)
        )  # never, where none is given
        assert (RUNS - missed.sum(0)).min() >= FEWEST_COVERED, name


def test_the_share_has_an_interval_once_the_attack_is_significant():
    def all_recovered(starts):
        return recovered_share(*np.repeat([[True], [False], [True]], starts, axis=1))

    assert [math.isnan(all_recovered(n).low) for n in (2, 5, 6)] == [True, True, False]
    assert 0.75 < all_recovered(20).low < 0.85 and 0.96 < all_recovered(100).low < 0.97


def test_rounding_never_narrows_an_interval():
    assert interval(0.9963, 1.0) == "99–100" and interval(0.07, 0.29) == "7–29"
    for low, high in np.sort(np.random.RandomState(0).uniform(-1, 2, (200, 2))):
        shown = re.fullmatch("(.*) to (.*)", interval(low, high, 1, " to ").replace("−", "-"))
        assert -0.1 < float(shown[1]) - 100 * low <= 0 <= float(shown[2]) - 100 * high < 0.1
