"""Statistics of arms that ran on the same starts."""

import bisect
import math
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, gammaln, xlog1py, xlogy

ALPHA, POWER = 0.05, 0.8
DISAGREEMENT = 0.3  # of two arms, as a share of starts, where a plan must assume one
RESAMPLES = 10_000


class Estimate(NamedTuple):
    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


def mcnemar(wins: int, losses: int) -> float:
    """The exact two-sided p, from the starts on which only one arm or only the other succeeded."""
    return min(1.0, 2 * float(bdtr(min(wins, losses), wins + losses, 0.5)))


def holm(p: np.ndarray) -> np.ndarray:
    order = np.argsort(p)
    adjusted = np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return adjusted


def recovered_share(clean: np.ndarray, attacked: np.ndarray, defended: np.ndarray) -> Estimate:
    """(defended − attacked) / (clean − attacked), with a 95% percentile bootstrap over starts.

    It has no value unless the attack costs something, and no interval unless it surely does.
    """
    gains = np.stack([defended, clean], axis=1).astype(int) - attacked[:, None]
    regained, lost = gains.sum(0)
    if lost <= 0:
        return Estimate()
    # Starts are of a few kinds only, so a resample is a draw of how many of each.
    kinds, counts = np.unique(gains, axis=0, return_counts=True)
    draws = np.random.RandomState(0).multinomial(len(gains), counts / len(gains), RESAMPLES) @ kinds
    defined = draws[draws[:, 1] > 0]
    if len(defined) < (1 - ALPHA / 2) * RESAMPLES:
        return Estimate(regained / lost)
    low, high = np.quantile(defined[:, 0] / defined[:, 1], [ALPHA / 2, 1 - ALPHA / 2])
    return Estimate(regained / lost, low, high)


def power(pairs: int, difference: float, disagreement: float) -> float:
    """The chance that the exact McNemar test finds a true difference in success rate."""
    m = np.arange(pairs + 1)  # starts on which the arms disagree
    ways = gammaln(pairs + 1) - gammaln(m + 1) - gammaln(pairs - m + 1)
    chance = np.exp(ways + xlogy(m, disagreement) + xlog1py(pairs - m, -disagreement))
    m, chance = m[chance > 1e-12], chance[chance > 1e-12]
    losses = np.arange(m.max() // 2 + 1)[:, None]
    significant = (2 * bdtr(losses, m, 0.5) <= ALPHA).sum(0)  # this many counts of losses are
    found = bdtr(significant - 1, m, (1 - difference / disagreement) / 2)
    return float(chance @ np.where(significant > 0, found, 0))


def detectable_difference(pairs: int) -> float | None:
    """The least that is found with 80% power, to a thousandth. None if no difference is."""

    def is_missed(thousandths: int) -> bool:
        difference = thousandths / 1000
        return power(pairs, difference, max(DISAGREEMENT, difference)) < POWER

    least = 1 + bisect.bisect_left(range(1, 1001), True, key=lambda n: not is_missed(n))
    return least / 1000 if least <= 1000 else None
