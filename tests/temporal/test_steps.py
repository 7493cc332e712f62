from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.metrics import adjusted_rand_score

from benchmarks import gtea
from pov_prompts._utils.errors import InputError
from pov_prompts.temporal import Features, find_steps
from pov_prompts.temporal.clustering import LANDMARKS, kmeans, spectral
from pov_prompts.temporal.steps import METHODS

GTEA = Path(__file__).parents[3] / "shared/data/gtea"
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
def test_the_default_works_at_any_rate_width_and_scale(rate, channels, scale, offset):
    found = find_steps(Features.of(scale * recipe(rate, channels) + offset, rate=rate), 4)
    assert [step.label for step in found] == ORDER
    assert [step.end for step in found] == pytest.approx([12, 24, 36, 48, 60], abs=0.51)


def test_the_default_flickers_less_than_kmeans():
    features = Features.of(recipe(4, 16, noise=2), rate=4)
    assert len(find_steps(features, 4)) < len(find_steps(features, 4, method="kmeans")) / 3


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("values", [np.ones((1, 3)), np.zeros((30, 2)), np.eye(3), recipe(1, 1)])
def test_steps_cover_any_video_and_repeat(method, values):
    features = Features.of(values, rate=3)
    found = find_steps(features, method=method)
    assert [0, *(step.end for step in found)] == [*(step.start for step in found), features.end]
    assert all(step.start < step.end and step.label < 7 for step in found)
    assert found == find_steps(features, method=method)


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
    assert f1["sticky"] > f1["spectral"] > f1["chunks"] > f1["random"]
