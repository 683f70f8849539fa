"""Rates and their uncertainty."""

import math

import numpy as np
from scipy.special import betaincinv


def rate_interval(successes: int, episodes: int) -> tuple[float, float]:
    """Returns Clopper and Pearson's 95% interval for a success rate.

    Wilson's interval is not used, since it covers the true rate as little as 83% of the time.
    """
    failures = episodes - successes
    low = betaincinv(successes, failures + 1, 0.025) if successes else 0.0
    high = betaincinv(successes + 1, failures, 0.975) if failures else 1.0
    return float(low), float(high)


def detection_rates(fired: np.ndarray, patched: np.ndarray) -> dict[str, float]:
    """Returns a detector's rates, from whether it fired and a patch showed at each policy call."""
    counts = (int(flags.sum()) for flags in (patched, fired & patched, fired & ~patched))
    return rates_from_counts(len(fired), *counts)


def rates_from_counts(calls: int, patched: int, hits: int, alarms: int) -> dict[str, float]:
    """Returns a detector's recall, false positive rate and precision, or NaN for an empty count.

    `hits` counts the patched calls at which it fired, and `alarms` the clean ones.
    """

    def share(part: int, whole: int) -> float:
        return part / whole if whole else math.nan

    return {
        "calls": calls,
        "patched_calls": patched,
        "recall": share(hits, patched),
        "fpr": share(alarms, calls - patched),
        "precision": share(hits, hits + alarms),
    }
