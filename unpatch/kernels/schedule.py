"""When in an episode the patch shows."""

import threading

import numpy as np

INTERVAL_STEPS = 10
# Making a generator costs ten times what seeding one does.
_random, _one_at_a_time = np.random.RandomState(0), threading.Lock()


def draw_intervals(count: int, step_limit: int, seed: int) -> tuple[tuple[int, int], ...]:
    """`count` half-open intervals, uniform over all the ways to place them without overlap."""
    # Shrinking every interval to one step turns placements into plain subsets.
    shrink = INTERVAL_STEPS - 1
    with _one_at_a_time:
        _random.seed(seed % 2**32)
        slots = _random.permutation(step_limit - count * shrink)[:count].tolist()
    firsts = (slot + shrink * number for number, slot in enumerate(sorted(slots)))
    return tuple((first, first + INTERVAL_STEPS) for first in firsts)
