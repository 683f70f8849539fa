"""Tests whether two samples of vectors come from one distribution."""

import numpy as np

PERMUTATIONS = 20_000


def differ(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two samples, each (sample, width), differ by a permutation test of energy distance.

    For samples from one distribution, it wrongly says so once in 10,000 times.
    """
    both = np.concatenate([one, other]).astype(np.float64)
    distances = np.linalg.norm(both[:, None] - both, axis=-1)
    sides = np.repeat([1 / len(one), -1 / len(other)], [len(one), len(other)])
    shuffled = np.random.default_rng(0).permuted(np.tile(sides, (PERMUTATIONS, 1)), axis=1)
    by_chance = -(shuffled @ distances * shuffled).sum(1)
    # Ties count as chance, however they round.
    return bool((by_chance >= -sides @ distances @ sides - 1e-9 * distances.max()).sum() <= 1)
