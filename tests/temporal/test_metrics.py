from functools import cache
from itertools import product

import numpy as np
import pytest

from pov_prompts.temporal import Segment
from pov_prompts.temporal.segments import labels_at, runs, viterbi_decode
from pov_prompts.temporal.tasks import metrics


def digits(text):
    return [int(character) for character in text]


def test_step_scores_on_the_worked_example():
    scores = metrics.step_scores([digits("00111122")], [digits("00011111")])
    precision, recall = 19 / 30, 7 / 8
    f1 = 200 * precision * recall / (precision + recall)
    assert scores == pytest.approx({"F1": f1, "IoU": 700 / 12})
    assert scores["F1"] == pytest.approx(73.5, abs=0.05)


def test_an_absent_step_can_use_up_a_cluster_unless_dropped():
    truth, clusters = [digits("11112"), digits("01")], [digits("00010"), digits("01")]
    # In the first video, step 2 shares nothing with the cluster that is left for it.
    assert metrics.step_scores(truth, clusters)["IoU"] == pytest.approx(100 * (0.3 + 1) / 2)
    assert metrics.step_scores(truth, clusters, drop_absent=False)["IoU"] == pytest.approx(80)


def test_segmentation_scores_on_the_worked_example():
    scores = metrics.segmentation_scores([digits("11112222")], [digits("11212222")])
    assert (scores["accuracy"], scores["edit"]) == (87.5, 50)
    assert scores["F1@0.50"] == pytest.approx(200 / 3)


def test_background_separates_repeats_and_is_not_scored():
    assert metrics.segmentation_scores([digits("101")], [digits("111")])["edit"] == 50
    assert set(metrics.segmentation_scores([digits("00")], [digits("00")]).values()) == {100}


def test_levenshtein_equals_its_recursive_definition():
    @cache
    def slow(a, b):
        if not a or not b:
            return len(a + b)
        return min(slow(a[1:], b) + 1, slow(a, b[1:]) + 1, slow(a[1:], b[1:]) + (a[0] != b[0]))

    rng = np.random.default_rng(0)
    for _ in range(100):
        a, b = (tuple(rng.integers(3, size=rng.integers(8))) for _ in range(2))
        assert metrics.levenshtein(a, b) == slow(a, b)
    assert metrics.levenshtein([1, 2], [2, 1]) == 2  # a swap is two edits


def test_average_precision_by_hand():
    truth = [[Segment(0, 10, 1), Segment(20, 30, 1)], [Segment(0, 10, 1), Segment(0, 5, 2)]]
    first = [Segment(0, 10, 1, 0.9), Segment(1, 10, 1, 0.8), Segment(20, 30, 1, 0.6)]
    second = [Segment(20, 30, 1, 0.7), Segment(0, 10, 1, 0.5), Segment(0, 9, 3, 1.0)]
    # Class 1 goes hit, miss, miss, hit, hit. Class 2 is never found, and class 3 is not true.
    expected = 100 * ((1 + 3 / 5 + 3 / 5) / 3 + 0) / 2
    assert metrics.mean_average_precision(truth, [first, second]) == pytest.approx(expected)


def test_a_detection_falls_back_on_an_unclaimed_segment():
    truth, found = [Segment(0, 10, 1), Segment(2, 12, 1)], [Segment(0, 10, 1)] * 2
    assert metrics.mean_average_precision([truth], [found]) == 100


def test_grounding_needs_more_than_the_threshold():
    truth, ranked = [[Segment(0, 4, 0)]], [[Segment(0, 2, 0), Segment(0, 3, 0)]]
    assert metrics.grounding_recall(truth, ranked, 1, 0.5) == 0
    assert metrics.grounding_recall(truth, ranked, 2, 0.5) == 100


def test_anticipation_takes_the_best_candidate():
    assert metrics.anticipation_distance([[1, 2, 3, 4]], [[[0] * 4, [1, 2, 3, 0]]]) == 25


def test_runs_and_labels_undo_each_other():
    labels = np.random.default_rng(0).integers(3, size=50)
    assert (labels_at(runs(labels), np.arange(50) + 0.5) == labels).all()
    assert labels_at([Segment(1, 2, 2), Segment(0, 3, 1)], [0, 1, 2, 3]).tolist() == [1, 2, 1, 0]


@pytest.mark.parametrize("seed", range(5))
def test_steady_labels_equal_exhaustive_search(seed):
    evidence = np.random.default_rng(seed).standard_normal((6, 3))

    def total(labels):
        return evidence[range(6), labels].sum() - 0.8 * np.count_nonzero(np.diff(labels))

    assert tuple(viterbi_decode(evidence, 0.8)) == max(product(range(3), repeat=6), key=total)
