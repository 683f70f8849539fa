"""Ranks SAE features by how steadily they follow the patch."""

import numpy as np

STRONG_CORRELATION = 0.6


def correlations(activations: np.ndarray, patched: np.ndarray) -> np.ndarray:
    """Pearson's r of each feature with patch presence over one rollout; 0 if either is constant."""
    features = activations.astype(np.float64) - activations[0]  # a constant becomes exactly zero
    features -= features.mean(0)
    presence = patched - patched.mean()
    scale = np.linalg.norm(features, axis=0) * np.linalg.norm(presence)
    return np.divide(presence @ features, scale, out=np.zeros_like(scale), where=scale > 0)


def best_feature(r: np.ndarray) -> tuple[int, int]:
    """Picks from r (layer, rollout, feature) the feature that is strong in the most rollouts.

    Ties go to the highest mean. It returns the layer's place in r, and the feature's number.
    """
    strong, mean = (r > STRONG_CORRELATION).sum(1), r.mean(1)
    best = np.argmax(np.where(strong == strong.max(), mean, -np.inf))
    layer, feature = np.unravel_index(best, mean.shape)
    return int(layer), int(feature)
