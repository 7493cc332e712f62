from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.metrics import adjusted_rand_score

from benchmarks import gtea
from pov_prompts._utils.errors import InputError
from pov_prompts.temporal import Features, find_shared_steps, find_steps
from pov_prompts.temporal.clustering import LANDMARKS, kmeans, spectral
from pov_prompts.temporal.steps.finding import METHODS
from pov_prompts.temporal.steps.step_model import ward_joins
from tests.temporal.kitchen import GTEA

ORDER = [0, 1, 2, 0, 3]


def blobs(count, noise):
    rng = np.random.default_rng(0)
    truth = rng.integers(4, size=count)
    return torch.from_numpy(np.eye(6)[truth] + noise * rng.standard_normal((count, 6))), truth


def test_clustering_agrees_with_scikit_learn():
    points, _ = blobs(300, 0.3)
    theirs = KMeans(4, n_init=10, random_state=0).fit_predict(points)
    assert adjusted_rand_score(kmeans(points, 4), theirs) > 0.98
    unit = torch.nn.functional.normalize(points)
    rival = SpectralClustering(4, affinity="precomputed", random_state=0)
    theirs = rival.fit_predict((unit @ unit.T / 0.5).exp().numpy())
    assert adjusted_rand_score(spectral(points, 4, 0.5), theirs) > 0.98


def test_spectral_clustering_extends_past_its_landmarks():
    points, truth = blobs(3 * LANDMARKS, 0.15)
    assert adjusted_rand_score(spectral(points, 4, 0.05), truth) > 0.99


def recipe(rate, channels, noise=1.0):
    """Five stretches of 12 seconds, of which the fourth repeats the first."""
    rng = np.random.default_rng(channels)
    values = rng.standard_normal((4, channels))[np.repeat(ORDER, round(12 * rate))]
    return values + noise * rng.standard_normal(values.shape)


@pytest.mark.parametrize(
    ("rate", "channels", "scale", "offset"),
    [(0.5, 2048, 1, 0), (2, 64, 1e-4, 0), (10, 16, 1e4, 0), (60, 256, 1, 5)],
)
@pytest.mark.parametrize("count", [4, None])
def test_the_default_works_at_any_rate_width_and_scale(rate, channels, scale, offset, count):
    found = find_steps(Features.of(scale * recipe(rate, channels) + offset, rate=rate), count)
    assert [step.label for step in found] == ORDER
    assert [step.end for step in found] == pytest.approx([12, 24, 36, 48, 60], abs=0.51)


def acted(order, seed, means, noise=0.5):
    """A video at 4 rows a second whose steps last 6 to 14 seconds, and each row's step."""
    rng = np.random.default_rng(seed)
    truth = np.repeat(order, rng.integers(24, 56, len(order)))
    return means[truth] + noise * rng.standard_normal((len(truth), means.shape[1])), truth


@pytest.mark.parametrize("order", [[0], [0, 1], [0, 1, 2] * 10, list(range(12)), list(range(30))])
def test_the_number_of_steps_is_chosen(order):
    values, _ = acted(order, 0, np.random.default_rng(1).standard_normal((30, 64)))
    assert [step.label for step in find_steps(Features.of(values, rate=4))] == order


def test_a_rhythm_that_all_steps_share_is_not_taken_for_steps():
    values, truth = acted(range(8), 0, np.eye(16), noise=0.1)
    values[:, -1] += 0.8 * np.sign(np.sin(np.arange(len(truth)) * 0.9))
    features = Features.of(values, rate=4)
    assert [step.label for step in find_steps(features, 8)] == list(range(8))
    assert len(find_steps(features, 8, method="kmeans")) > 30


@pytest.mark.parametrize("count", [5, None])
def test_videos_share_steps_that_are_numbered_in_their_usual_order(count):
    orders = [[1, 0, 2, 3, 4], [0, 1, 2, 3, 4], [0, 1, 3, 4], [0, 1, 2, 3, 2, 4], [0, 1, 2, 3, 4]]
    rng, videos = np.random.default_rng(0), []
    means = rng.standard_normal((5, 64))
    for seed, order in enumerate(orders):
        every = 1 + seed % 2  # Each has its own camera, and some another rate.
        values = acted(order, seed, means)[0][::every] + 2 * rng.standard_normal(64)
        videos.append(Features.of(values, rate=4 / every))
    found = find_shared_steps(videos, count)
    assert [[step.label for step in steps] for steps in found] == orders
    with pytest.raises(InputError, match="video 2 have 3 channels, not 64"):
        find_shared_steps([videos[0], Features.of(np.eye(3), rate=1)])


def test_the_usual_order_tells_apart_steps_that_look_alike():
    means = np.eye(16)[[0, 1, 2, 3, 1, 4]]
    videos = [Features.of(acted(range(6), seed, means, 0.2)[0], rate=4) for seed in range(4)]
    for steps in find_shared_steps(videos, 6):
        assert [step.label for step in steps] == list(range(6))


def test_joins_equal_scipys_ward_clustering_until_they_earn_something():
    points = blobs(60, 0.5)[0]
    joins, groups = ward_joins(points, np.ones(60), np.zeros((60, 60))), np.arange(60)
    for kept, gone in joins[:-5]:
        groups[groups == gone] = kept
    assert adjusted_rand_score(groups, fcluster(linkage(points, "ward"), 6, "maxclust")) == 1
    saved = np.zeros((60, 60))
    saved[3, 40] = saved[40, 3] = 100
    assert ward_joins(points, np.ones(60), saved)[0] == (3, 40)


def test_the_default_flickers_less_than_kmeans():
    features = Features.of(recipe(4, 16, noise=2), rate=4)
    assert len(find_steps(features, 4)) < len(find_steps(features, 4, method="kmeans")) / 3


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("values", [np.ones((1, 3)), np.zeros((30, 2)), np.eye(3), recipe(1, 1)])
@pytest.mark.parametrize("count", [7, None])
def test_steps_cover_any_video_and_repeat(method, values, count):
    features = Features.of(values, rate=3)
    found = find_steps(features, count, method=method)
    assert [0, *(step.end for step in found)] == [*(step.start for step in found), features.end]
    assert all(step.start < step.end and step.label < 7 for step in found)
    assert found == find_steps(features, count, method=method)
    assert len(find_shared_steps([features, features], count, method=method)) == 2


@pytest.mark.parametrize("seed", range(3))
def test_ordered_steps_equal_exhaustive_search(seed):
    points = np.random.default_rng(seed).standard_normal((12, 3))
    points /= np.linalg.norm(points, axis=1, keepdims=True)

    def variance(cuts):
        return sum(len(part) * part.var(0).sum() for part in np.split(points, cuts))

    found = find_steps(Features.of(points, rate=1), 4, method="ordered")
    assert tuple(s.start for s in found[1:]) == min(combinations(range(1, 12), 3), key=variance)


def test_uneven_times_are_followed():
    times = np.r_[np.arange(20), 20 + np.arange(80) / 4] + 100.5
    found = find_steps(Features.of(np.eye(2)[(times > 110).astype(int)], times=times), 2)
    assert [step.end for step in found] == pytest.approx([110, 140.4], abs=0.3)


@pytest.mark.parametrize("options", [{"num_steps": 0}, {"num_steps": 10**6}, {"method": "best"}])
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=r"from 1 to|Choose from"):
        find_steps(Features.of(np.eye(3), rate=1), **options)


@pytest.mark.skipif(not GTEA.exists(), reason="needs the GTEA features")
def test_on_gtea_the_default_beats_the_baselines():
    f1 = {name: scores["F1"] for name, scores in gtea.steps(*gtea.read_fold(GTEA / "fold1"), 0)}
    assert f1["auto"] > f1["spectral"] > f1["chunks"] > f1["random"]
