"""Chooses the steps of an episode at which the patch shows."""

import threading

import numpy as np

INTERVAL_STEPS = 10
# One generator is reused, since making one costs ten times as much as seeding it.
_random, _one_at_a_time = np.random.RandomState(0), threading.Lock()


def draw_intervals(count: int, step_limit: int, seed: int) -> tuple[tuple[int, int], ...]:
    """Draws `count` half-open intervals of steps, uniformly over all placements without overlap."""
    # Shrinking every interval to one step turns placements into plain subsets.
    shrink = INTERVAL_STEPS - 1
    with _one_at_a_time:
        _random.seed(seed % 2**32)
        slots = _random.permutation(step_limit - count * shrink)[:count].tolist()
    firsts = (slot + shrink * number for number, slot in enumerate(sorted(slots)))
    return tuple((first, first + INTERVAL_STEPS) for first in firsts)
