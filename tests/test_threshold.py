"""Where τ is set, given a false positive rate."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit

from unpatch.artefact import make_artefact
from unpatch.defenses.suppress.logistic import threshold_at
from unpatch.defenses.suppress.probe import threshold_for


def threshold(clean, patched, fpr=0.02):
    logits = {"clean_logits": np.array(clean, float), "patched_logits": np.array(patched, float)}
    return threshold_for(make_artefact(logits), fpr)


@pytest.mark.parametrize(
    ("clean", "patched", "fpr", "expected"),
    [
        ([-9, -8, -6], [4, 7], 0, -1),
        ([-9, -8, -6], [4, 7], 0.4, -1),  # a false alarm that gains no recall is not spent
        ([-9, -8, 3], [4, 7], 0.4, -2.5),  # one clean outlier does not push it up to the patched
        ([-9, -8, -6], [-7, 4, 7], 0, -1),  # a patched call among the clean ones is lost anyway
        ([-9, -8, -6], [-7, 4, 7], 0.4, -7.5),  # unless the rate allows catching it
        ([-9, -8, -6], [-10], 0, -6),
    ],
)
def test_it_lies_in_the_middle_of_the_widest_gap(clean, patched, fpr, expected):
    assert logit(threshold(clean, patched, fpr)) == pytest.approx(expected, abs=1e-4)


@given(st.integers(0, 2**32 - 1), st.integers(1, 300), st.floats(0, 0.5), st.floats(-2, 25))
def test_it_keeps_the_rate_and_the_recall_of_the_lowest_one(seed, count, fpr, distance):
    clean, patched = np.random.default_rng(seed).normal([[-8], [distance - 8]], 2, (2, count))
    chosen, lowest = threshold(clean, patched, fpr), threshold_at(clean, fpr)
    assert (expit(clean) > chosen).mean() <= fpr
    assert np.array_equal(expit(patched) > chosen, expit(patched) > lowest)


def test_the_rate_holds_on_new_scenes_if_the_probe_separates_well():
    """The calls of one rollout score alike, so a few rollouts say little about the next one."""
    rng = np.random.default_rng(0)

    def calls(rollouts, centre):
        return rng.normal(rng.normal(centre, 1, (rollouts, 1)), 0.3, (rollouts, 50)).ravel()

    clean, patched = calls(2000, -6), calls(2000, 6)
    splits = [(calls(4, -6), calls(4, 6)) for _ in range(50)]
    assert np.mean([expit(clean) > threshold_at(own, 0.02) for own, _ in splits]) > 0.1
    assert np.mean([expit(clean) > threshold(*split) for split in splits]) < 0.001
    assert np.mean([expit(patched) > threshold(*split) for split in splits]) > 0.999


def test_a_gate_can_open_however_far_apart_the_classes_are():
    assert logit(threshold([-5], [500])) < 500
