"""The linear probe that detects a patch, and its threshold."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit

LARGEST_LOGIT = 30.0  # not far above it, τ rounds to 1 and the gate never opens
_one_at_a_time = threading.Lock()  # the limit on threads is the whole process's


class Probe(NamedTuple):
    weight: np.ndarray
    bias: float
    c: float

    def logits(self, pooled: np.ndarray) -> np.ndarray:
        return pooled @ self.weight + self.bias


class Labelled(NamedTuple):
    pooled: np.ndarray
    patched: np.ndarray


def split_pairs(pairs: int) -> tuple[range, range, range]:
    """Splits one task's pairs of rollouts 60/20/20 into training, development and test."""
    held_out = max(1, round(0.2 * pairs))
    trained = pairs - 2 * held_out
    return range(trained), range(trained, pairs - held_out), range(pairs - held_out, pairs)


def fit_probe(
    training: Labelled, clean: np.ndarray, patched: np.ndarray, cs: Sequence[float], fpr: float
) -> Probe:
    """Fits a class-balanced probe, with the C that detects most of `patched` at `fpr` on `clean`.

    Ties are common, and go to the lower class-balanced log loss.
    """
    from sklearn.linear_model import LogisticRegression  # a second to import, and seldom needed
    from threadpoolctl import threadpool_limits

    def fit(c: float) -> Probe:
        model = LogisticRegression(alpha=1 / c, class_weight="balanced", max_iter=5000)
        model.fit(training.pooled.astype(np.float64), training.patched)
        return Probe(model.coef_[0], float(model.intercept_[0]), c)

    def merit(probe: Probe) -> tuple[float, float]:
        negatives, positives = probe.logits(clean), probe.logits(patched)
        recall = np.mean(expit(positives) > threshold_at(negatives, fpr))
        return recall, log_expit(positives).mean() + log_expit(-negatives).mean()

    with _one_at_a_time, threadpool_limits(1):  # the thread count would change the rounding
        return max(map(fit, sorted(cs)), key=merit)


def threshold_at(clean_logits: np.ndarray, fpr: float) -> float:
    """The lowest τ, within rounding, that at most `fpr` of the clean scores exceed."""
    return float(expit(_lowest_logit(clean_logits, fpr)))


def threshold_between(clean_logits: np.ndarray, patched_logits: np.ndarray, fpr: float) -> float:
    """Among the τ that detect as much as the lowest one, finds the farthest from every score.

    The lowest one lies right beside the clean scores, so new scenes cross it far too often.
    Distance is measured between logits.
    """
    lowest = _lowest_logit(clean_logits, fpr)
    detected = patched_logits[patched_logits > lowest]
    if not len(detected):
        return float(expit(lowest))
    strays = clean_logits[(clean_logits > lowest) & (clean_logits < detected.min())]
    edges = np.array([lowest, *np.sort(strays), detected.min()])
    widest = np.argmax(np.diff(edges))
    middle = edges[widest : widest + 2].mean()
    return float(expit(max(lowest, min(middle, LARGEST_LOGIT))))


def _lowest_logit(clean_logits: np.ndarray, fpr: float) -> float:
    allowed = int(fpr * len(clean_logits))
    return np.sort(clean_logits)[-1 - allowed] + 1e-6
