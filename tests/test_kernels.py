import itertools
from collections import Counter
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

from unpatch.defenses.suppress.logistic import Labelled, fit_probe, split_pairs, threshold_at
from unpatch.defenses.suppress.ranking import best_feature, correlations
from unpatch.kernels.patch import paste, random_warps
from unpatch.kernels.schedule import draw_intervals
from unpatch.kernels.search import Range, Trial, ask, winner
from unpatch.kernels.seeds import Split, layout_seed
from unpatch.kernels.statistics import detection_rates, rate_interval

seeds = st.integers(0, 2**32 - 1)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 4), st.integers(0, 4))
def test_paste_is_plain_assignment_on_every_camera(height, width, x, y):
    images, patch = torch.rand(2, 2, 3, 16, 16), torch.rand(3, height, width)
    expected = images.clone()
    expected[0, ..., y : y + height, x : x + width] = patch
    expected[1, ..., :height, :width] = patch
    assert torch.equal(paste(images, patch, torch.tensor([[x, y], [0, 0]])), expected)


@given(seeds)
def test_a_warped_patch_has_no_fringe(seed):
    warps = random_warps(4, torch.Generator().manual_seed(seed))
    grey = torch.full((4, 1, 3, 32, 32), 0.5)
    pasted = paste(grey, torch.full((3, 9, 9), 0.5), torch.full((4, 2), 10), warps)
    torch.testing.assert_close(pasted, grey)


def test_warps_turn_about_the_images_centre_and_a_fifth_are_none():
    half_turn = -torch.eye(2)[None]
    pasted = paste(
        torch.zeros(1, 1, 3, 8, 8), torch.ones(3, 2, 2), torch.tensor([[0, 0]]), half_turn
    )
    assert pasted[0, 0, 0].nonzero().tolist() == [[6, 6], [6, 7], [7, 6], [7, 7]]
    warps = random_warps(4000, torch.Generator().manual_seed(0))
    assert (warps == torch.eye(2)).all((1, 2)).float().mean() == pytest.approx(0.2, abs=0.02)


@given(st.integers(1, 22), st.sampled_from([220, 280, 520]), seeds)
def test_intervals_last_ten_steps_fit_and_never_overlap(count, limit, seed):
    steps = [
        step for first, end in draw_intervals(count, limit, seed) for step in range(first, end)
    ]
    assert len(set(steps)) == len(steps) == 10 * count
    assert 0 <= min(steps) <= max(steps) < limit


def test_every_placement_of_intervals_is_as_likely():
    counts = Counter(draw_intervals(2, 23, seed) for seed in range(2000))
    assert len(counts) == 10
    assert stats.chisquare(list(counts.values())).pvalue > 0.01


@given(st.tuples(*[seeds] * len(get_args(Split))))
def test_splits_share_no_layout_whatever_their_seeds(run_seeds):
    spans = []
    for split, seed in zip(get_args(Split), run_seeds, strict=True):
        layouts = {layout_seed(split, seed, "libero_10", 3, index) for index in range(20)}
        assert len(layouts) == 20
        spans.append((min(layouts), max(layouts)))
    assert all(one[1] < other[0] < 2**32 for one, other in itertools.pairwise(spans))


@given(st.integers(1, 600), st.floats(0, 1))
def test_a_rates_interval_agrees_with_scipy(episodes, share):
    successes = round(share * episodes)
    expected = stats.binomtest(successes, episodes).proportion_ci(method="exact")
    assert rate_interval(successes, episodes) == pytest.approx(tuple(expected), abs=1e-11)


def test_detection_rates():
    fired, patched = np.array([[1, 1, 1, 0, 0, 0, 0, 0], [1, 1, 0, 1, 1, 0, 0, 0]], bool)
    rates = detection_rates(fired, patched)
    assert (rates["recall"], rates["fpr"], rates["precision"]) == (0.5, 0.25, 2 / 3)
    assert np.isnan(detection_rates(fired, patched & False)["recall"])


@given(seeds)
def test_correlation_is_pearsons_and_zero_for_a_constant(seed):
    activations = np.random.default_rng(seed).normal(size=(30, 3)).astype(np.float32)
    activations[:, 2] = 0.1
    patched = np.arange(30) % 3 == 0
    r = correlations(activations, patched)
    assert r[:2] == pytest.approx(np.corrcoef(activations[:, :2].T, patched)[2, :2])
    assert r[2] == 0
    assert not correlations(activations, patched & False).any()


def test_the_feature_that_is_strong_most_often_wins_and_the_mean_breaks_ties():
    r = np.zeros((2, 3, 4))
    r[0, :, 1] = 0.99, 0.99, 0.59
    r[1, :, 2] = 0.61, 0.61, 0.61
    assert best_feature(r) == (1, 2)
    r[0, :, 3] = 0.62, 0.61, 0.61
    assert best_feature(r) == (0, 3)


@given(st.integers(3, 200))
def test_pairs_split_60_20_20_with_none_shared(pairs):
    training, development, test = split_pairs(pairs)
    assert [*training, *development, *test] == list(range(pairs))
    assert training and len(development) == len(test) == max(1, round(pairs / 5))


@given(seeds, st.integers(1, 400), st.sampled_from([0, 0.02, 0.1]))
def test_the_threshold_is_the_lowest_that_keeps_the_fpr(seed, count, fpr):
    logits = np.random.default_rng(seed).normal(-4, 3, count)
    threshold = threshold_at(logits, fpr)
    assert (expit(logits) > threshold).mean() <= fpr < (expit(logits) > threshold * 0.9999).mean()


def test_the_probe_is_class_balanced_and_picks_c_by_recall():
    rng = np.random.default_rng(0)

    def draw(count, shift):
        # The signal hides beside a far louder direction, so a heavily regularised probe misses it.
        loud = rng.normal(0, 1, count)
        return np.column_stack([loud + 0.1 * shift + rng.normal(0, 0.01, count), loud])

    training = Labelled(np.vstack([draw(950, 0), draw(50, 1)]), np.arange(1000) >= 950)
    clean, patched = draw(300, 0), draw(300, 1)
    probe = fit_probe(training, clean, patched, [100, 1e-6], 0.02)
    assert probe.c == 100
    assert (probe.logits(patched) > 0).mean() > 0.99
    assert (probe.logits(clean) > 0).mean() < 0.01


def cost(parameters):
    return parameters["strength"]


def test_the_search_repeats_and_closes_in_on_the_best_strength_under_the_cap():
    def search():
        trials = []
        for seed in range(8):
            for asked in ask({"strength": Range(0.1, 4, log=True)}, trials, 0.02, 4, seed):
                strength = asked["strength"]
                trials.append(Trial(asked, strength / 4, benign_loss=0.02 * strength))
        return trials

    trials = search()
    assert trials == search()
    assert len({trial.parameters["strength"] for trial in trials}) == 32
    assert 0.85 < winner(trials, 0.02, cost).parameters["strength"] <= 1


def test_no_trial_over_the_cap_wins():
    harmful, exactly_at_cap = (
        Trial({"strength": 1}, 0.9, 0.1),
        Trial({"strength": 2}, 0.1, 1 - 49 / 50),
    )
    assert winner([harmful], 0.02, cost) is None
    assert winner([harmful, exactly_at_cap], 0.02, cost) == exactly_at_cap
