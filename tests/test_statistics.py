"""Paired statistics, against statsmodels, scipy and simulation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar as their_mcnemar
from statsmodels.stats.multitest import multipletests

from unpatch.kernels.paired import detectable_difference, holm, mcnemar, power, recovered_share


@given(st.integers(0, 300), st.integers(0, 300))
def test_mcnemar(wins, losses):
    assert mcnemar(wins, losses) == pytest.approx(their_mcnemar([[0, wins], [losses, 0]]).pvalue)


@settings(max_examples=8)  # statsmodels collects garbage at every call
@given(st.lists(st.floats(0, 1), min_size=1, max_size=12))
def test_holm(p):
    assert holm(np.array(p)) == pytest.approx(multipletests(p, method="holm")[1])


def test_the_recovered_share_and_its_interval():
    skill = np.random.RandomState(0).rand(400)
    luck = np.random.RandomState(1).normal(0, 0.1, (3, 400))
    arms = skill + luck < np.array([[0.9], [0.3], [0.6]])

    def share(clean, attacked, defended, axis=-1):
        rates = [arm.mean(axis) for arm in (clean, attacked, defended)]
        return (rates[2] - rates[1]) / (rates[0] - rates[1])

    theirs = stats.bootstrap(tuple(arms), share, paired=True, method="percentile", rng=0)
    value, *interval = recovered_share(*arms)
    assert value == pytest.approx(share(*arms))
    assert interval == pytest.approx(theirs.confidence_interval, abs=0.006)


def test_a_harmless_attack_has_no_share_and_a_doubtful_one_no_interval():
    clean, attacked = np.ones(50, bool), np.arange(50) > 0
    assert np.isnan(recovered_share(clean, clean, clean)).all()
    assert np.isnan(recovered_share(clean, attacked, clean)).tolist() == [False, True, True]


@pytest.mark.parametrize("pairs", [20, 100, 500])
def test_the_detectable_difference_is_found_four_times_in_five(pairs):
    difference = detectable_difference(pairs)
    disagreement = max(0.3, difference)
    chances = [(disagreement + difference) / 2, (disagreement - difference) / 2, 1 - disagreement]
    draws = np.random.RandomState(0).multinomial(pairs, chances, 20_000)
    found = np.mean([mcnemar(wins, losses) <= 0.05 for wins, losses, _ in draws])
    assert found == pytest.approx(0.8, abs=0.015)
    assert power(pairs, difference - 0.001, max(0.3, difference - 0.001)) < 0.8


def test_five_pairs_can_show_nothing():
    assert detectable_difference(5) is None and detectable_difference(6) is not None
