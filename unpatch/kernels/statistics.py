"""Rates and their uncertainty."""

import math
from statistics import NormalDist

import numpy as np

Z_95 = NormalDist().inv_cdf(0.975)


def wilson_interval(successes: int, episodes: int) -> tuple[float, float]:
    """The 95% interval of a success rate. With no episodes, anything is possible."""
    if not episodes:
        return 0.0, 1.0
    centre, total = successes + Z_95**2 / 2, episodes + Z_95**2
    spread = Z_95 * math.sqrt(successes * (episodes - successes) / episodes + Z_95**2 / 4)
    low = (centre - spread) / total if successes else 0.0
    return low, (centre + spread) / total if successes < episodes else 1.0


def detection_rates(fired: np.ndarray, patched: np.ndarray) -> dict[str, float]:
    """Over policy calls."""
    counts = (int(flags.sum()) for flags in (patched, fired & patched, fired & ~patched))
    return rates_from_counts(len(fired), *counts)


def rates_from_counts(calls: int, patched: int, hits: int, alarms: int) -> dict[str, float]:
    """A rate with nothing to count is NaN."""

    def share(part: int, whole: int) -> float:
        return part / whole if whole else math.nan

    return {
        "calls": calls,
        "patched_calls": patched,
        "recall": share(hits, patched),
        "fpr": share(alarms, calls - patched),
        "precision": share(hits, hits + alarms),
    }
