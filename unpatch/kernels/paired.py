"""Statistics that compare arms which ran on the same starts.

An arm is one defense with its settings, and a start is one initial state of a task.
"""

import bisect
import functools
import math
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, gammaln, xlog1py, xlogy

ALPHA, POWER = 0.05, 0.8
DISAGREEMENT = 0.3  # the share of starts on which a plan assumes that two arms' outcomes differ
DRAWS = 10_000
# The nonzero values that one start can add to (defended − attacked, clean − attacked).
_GAINS = np.array([(1, 1), (0, 1), (1, 0), (-1, 0), (0, -1), (-1, -1)])


class Estimate(NamedTuple):
    """A value and the ends of its 95% interval. Each is NaN where it is undefined."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


def mcnemar(wins: int, losses: int) -> float:
    """Returns the two-sided p-value of McNemar's exact test.

    `wins` counts the starts on which only one arm succeeded, and `losses` those on which only the
    other did.
    """
    return min(1.0, 2 * float(bdtr(min(wins, losses), wins + losses, 0.5)))


def holm(p: np.ndarray) -> np.ndarray:
    """Adjusts p-values for multiple comparisons, by Holm's method."""
    order = np.argsort(p)
    adjusted = np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return adjusted


def recovered_share(clean: np.ndarray, attacked: np.ndarray, defended: np.ndarray) -> Estimate:
    """Estimates the share of the success lost to an attack that a defense wins back.

    That is (defended − attacked) / (clean − attacked). Each array has one outcome per start. There
    is no value unless the attack lowers success, and no interval unless it does so significantly.
    """
    gains = np.stack([defended, clean], axis=1).astype(int) - attacked[:, None]
    regained, lost = gains.sum(0)
    if lost <= 0:
        return Estimate()
    counts = (gains[:, None] == _GAINS).all(2).sum(0)
    return Estimate(regained / lost, *_share_interval(tuple(counts.tolist())))


@functools.lru_cache(maxsize=2**12)
def _share_interval(counts: tuple[int, ...]) -> tuple[float, float]:
    """Returns the share's 95% interval, from how many starts had each outcome in `_GAINS`.

    This is Gaffke's bound on a mean, solved for the share. For a plain rate it is
    Clopper–Pearson's. Starts get random weights, as in a Bayesian bootstrap, and one more start is
    added, with the outcome that is worst for each end. A plain bootstrap knows only the outcomes
    that it has seen, so from few starts it gives an interval without width.
    """
    random = np.random.RandomState(0)
    sums = random.standard_gamma(counts, (DRAWS, len(counts))) @ _GAINS
    regained, lost = sums.T[:, None] + _GAINS.T[..., None] * random.standard_exponential(DRAWS)
    costly, shares = lost.min(0) > 0, regained / lost
    low = np.quantile(np.where(costly, shares.min(0), -np.inf), ALPHA / 2, method="lower")
    high = np.quantile(np.where(costly, shares.max(0), np.inf), 1 - ALPHA / 2, method="higher")
    return (float(low), float(high)) if math.isfinite(high - low) else (math.nan, math.nan)


def power(pairs: int, difference: float, disagreement: float) -> float:
    """Returns the chance that McNemar's exact test finds a true difference in success rate."""
    m = np.arange(pairs + 1)  # starts on which the arms disagree
    ways = gammaln(pairs + 1) - gammaln(m + 1) - gammaln(pairs - m + 1)
    chance = np.exp(ways + xlogy(m, disagreement) + xlog1py(pairs - m, -disagreement))
    m, chance = m[chance > 1e-12], chance[chance > 1e-12]
    losses = np.arange(m.max() // 2 + 1)[:, None]
    # For each m, the test is significant if there are fewer losses than this.
    significant = (2 * bdtr(losses, m, 0.5) <= ALPHA).sum(0)
    found = bdtr(significant - 1, m, (1 - difference / disagreement) / 2)
    return float(chance @ np.where(significant > 0, found, 0))


def detectable_difference(pairs: int) -> float | None:
    """Returns the least difference in success rate that `pairs` starts find with 80% power.

    It is exact to a thousandth, and None if no difference is large enough.
    """

    def is_missed(thousandths: int) -> bool:
        difference = thousandths / 1000
        return power(pairs, difference, max(DISAGREEMENT, difference)) < POWER

    least = 1 + bisect.bisect_left(range(1, 1001), True, key=lambda n: not is_missed(n))
    return least / 1000 if least <= 1000 else None
