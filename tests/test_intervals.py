"""Intervals and the paired test, against scipy, published figures and simulated people."""

import numpy as np
import pytest
from scipy import stats

from pov_prompts import InputError, paired_gain
from pov_prompts.training.intervals import accuracy_interval

TRIALS = 500


@pytest.mark.parametrize(("right", "count"), [(0, 5), (36, 72), (9, 10), (21, 21)])
def test_independent_clips_get_wilsons_interval(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    hits = np.arange(count) < right
    assert accuracy_interval(hits) == accuracy_interval(hits, range(count))
    assert accuracy_interval(hits) == pytest.approx(expected, abs=1e-9)


def test_independent_pairs_get_tangos_interval_and_mcnemars_p():
    """Bentur's 21 children, as worked by Fagerland, Lydersen and Laake (2014)."""
    before, after = np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], [1, 7, 1, 12], 0).T
    result = paired_gain(before, after)
    assert result.gain == pytest.approx(-6 / 21)
    assert result.interval == pytest.approx((-0.517, -0.026), abs=1e-3)
    assert result.p_value == pytest.approx(stats.chi2.sf(6**2 / 8, 1))


@pytest.mark.parametrize("people", [2, 3, 4, 7, 30])
def test_the_test_by_groups_is_students_on_their_means(people):
    """With gains and losses almost even, the score test and the t-test have the same variance."""
    means = np.linspace(-0.8, 0.8, people) + 0.02
    after = (np.arange(1000) < 500 * (1 + means[:, None])).ravel()
    result = paired_gain(~after, after, np.repeat(np.arange(people), 1000))
    expected = stats.ttest_1samp(2 * after.reshape(people, -1).mean(1) - 1, 0)
    assert result.p_value == pytest.approx(expected.pvalue, abs=1e-3)


def people(draw, sizes, accuracy, likeness):
    """Hits of people whose own accuracies vary, with this correlation between a person's clips."""
    scale = 1 / likeness - 1
    own = draw.beta(accuracy * scale, (1 - accuracy) * scale, len(sizes))
    return draw.random(sum(sizes)) < np.repeat(own, sizes)


@pytest.mark.parametrize("sizes", [[40] * 7, [5, 10, 20, 20, 40, 80, 120], [6] * 40], ids=len)
@pytest.mark.parametrize(("accuracy", "likeness"), [(0.5, 0.3), (0.8, 0.1), (0.7, 0.001)])
def test_intervals_cover_the_truth_with_few_people(sizes, accuracy, likeness):
    draw, groups = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    covered = np.zeros(2)
    for _ in range(TRIALS):
        before, after = (people(draw, sizes, accuracy + gain, likeness) for gain in (-0.1, 0))
        result = paired_gain(before, after, groups)
        (low, high), (least, most) = accuracy_interval(after, groups), result.interval
        covered += [low <= accuracy <= high, least <= 0.1 <= most]
        assert (result.p_value < 0.05) == (not least <= 0 <= most)
    # Three standard errors of the simulation below 95%.
    assert (covered / TRIALS >= 0.92).all() and (covered < TRIALS).all()


@pytest.mark.parametrize("hits", [[1] * 12, [0] * 12, [1, 0] * 6])
@pytest.mark.parametrize("groups", [None, list("aaaabbbbcccc"), ["a"] * 12])
def test_no_interval_has_zero_width(hits, groups):
    same, opposite = (paired_gain(hits, h, groups) for h in (hits, [1 - hit for hit in hits]))
    for low, high in (accuracy_interval(hits, groups), same.interval, opposite.interval):
        assert high - low > 0.2
    assert (same.gain, same.p_value) == (0, 1)


def test_groups_that_are_all_right_count_once_each():
    assert accuracy_interval([1] * 12, list("aaaabbbbcccc")) == pytest.approx(
        accuracy_interval([1] * 3)
    )


def test_hits_are_checked():
    for after, message in (([1], "same clips"), ([0.5, 1], "True or False"), ([], "True or")):
        with pytest.raises(InputError, match=message):
            paired_gain([0, 1], after)
