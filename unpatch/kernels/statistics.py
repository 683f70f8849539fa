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
    """Over policy calls. A rate with nothing to count is NaN."""

    def share(flags: np.ndarray) -> float:
        return float(flags.mean()) if len(flags) else math.nan

    return {
        "calls": len(fired),
        "patched_calls": int(patched.sum()),
        "recall": share(fired[patched]),
        "fpr": share(fired[~patched]),
        "precision": share(patched[fired]),
    }
