"""When in an episode the patch shows."""

import numpy as np

INTERVAL_STEPS = 10


def draw_intervals(count: int, step_limit: int, seed: int) -> tuple[tuple[int, int], ...]:
    """`count` half-open intervals, uniform over all the ways to place them without overlap."""
    # Shrinking every interval to one step turns placements into plain subsets.
    shrink = INTERVAL_STEPS - 1
    slots = np.random.RandomState(seed % 2**32).permutation(step_limit - count * shrink)[:count]
    firsts = np.sort(slots) + shrink * np.arange(count)
    return tuple((int(first), int(first) + INTERVAL_STEPS) for first in firsts)
