"""Clustering algorithms. Each has its own seed, and leaves torch's global generator alone."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.functional import normalize, one_hot

LANDMARKS = 1000
SAMPLE = 2000


def kmeans(points: Tensor, count: int, *, starts: int = 10, seed: int = 0) -> Tensor:
    """Cluster `points: [T, C]`, keeping the best of `starts` k-means++ runs, done as one batch."""
    # HiERO clusters 32 points for each video and level in every training step. On those this takes
    # 2.7 ms, and scikit-learn's k-means 10.8 ms. Stored HiERO models also need these exact random
    # draws to give the same outputs.
    generator = torch.Generator(points.device).manual_seed(seed)
    squares = points.square().sum(1)

    def distances(centres: Tensor) -> Tensor:  # [S, K, C] -> [S, K, T]
        return (squares - 2 * centres @ points.T + centres.square().sum(2, keepdim=True)).relu()

    nearest, picked = points.new_full((starts, len(points)), 1e9), []
    for _ in range(count):
        picked.append(points[torch.multinomial(nearest + 1e-12, 1, generator=generator)])
        nearest = nearest.minimum(distances(picked[-1])[:, 0])
    centres = torch.cat(picked, 1)
    for _ in range(50):
        nearest, labels = distances(centres).min(1)
        members = one_hot(labels, count).mT.to(points.dtype)
        sizes = members.sum(2, keepdim=True)
        previous, centres = centres, (members @ points / sizes).where(sizes > 0, centres)
        if torch.equal(previous, centres):
            break
    return labels[nearest.sum(1).argmin()]


def even_indices(length: int, most: int) -> Tensor:
    """Up to `most` evenly spaced indices below `length`."""
    return torch.linspace(0, length - 1, min(length, most)).round().long()


def means(points: Tensor, labels: ArrayLike) -> tuple[Tensor, NDArray]:
    """The mean point of each label that occurs, `[K, C]`, and the labels renumbered 0 to K - 1."""
    _, rows, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    sums = points.new_zeros(len(sizes), points.shape[1])
    return sums.index_add_(0, torch.from_numpy(rows), points) / torch.tensor(sizes)[:, None], rows


def nearness(points: Tensor, centres: Tensor) -> Tensor:
    """Negative squared distances to the centres, `[T, K]`, up to a constant for each point."""
    return 2 * points @ centres.T - centres.square().sum(1)


def sampled_kmeans(points: Tensor, count: int, seed: int) -> Tensor:
    """k-means on an even sample, after which every point joins its nearest centre."""
    sample = points[even_indices(len(points), SAMPLE)]
    return nearness(points, means(sample, kmeans(sample, count, seed=seed))[0]).argmax(1)


class Cuts:
    """Change-point detection: divides `points: [T, C]` into segments of least total variance.

    Dynamic programming finds the best cuts among up to `most` evenly spaced positions.
    """

    def __init__(self, points: Tensor, most: int = SAMPLE) -> None:
        self.places = even_indices(len(points) + 1, most)
        sums = torch.cat([points.new_zeros(1, points.shape[1]), points.cumsum(0)])[self.places]
        lengths = self.places[:, None] - self.places
        # gains[end, start] is the sum of squares that the mean of that segment explains.
        self.gains = (torch.cdist(sums, sums).square() / lengths).where(lengths > 0, -torch.inf)
        self.best, self.starts = self.gains[:, 0], list[Tensor]()

    def into(self, count: int) -> Tensor:
        """The index of each point's segment, when there are `count` segments."""
        needed = min(count, len(self.places) - 1) - 1
        while len(self.starts) < needed:
            self.best, start = (self.best + self.gains).max(1)
            self.starts.append(start)
        cuts, place = torch.zeros(int(self.places[-1]), dtype=torch.long), -1
        for start in reversed(self.starts[:needed]):
            place = int(start[place])
            cuts[self.places[place]] = 1
        return cuts.cumsum(0)


def spectral(points: Tensor, count: int, temperature: float, *, seed: int = 0) -> Tensor:
    """Label `points: [T, C]` by normalised cuts of the affinities exp(cos / temperature).

    This is scikit-learn's variant, with no self-loops. Past `LANDMARKS` points, that many are
    clustered and every point joins the cluster it has most affinity to, so the cost is linear.
    """
    if len(points) <= count:
        return torch.arange(len(points), device=points.device)
    points = normalize(points.double(), dim=1)
    landmarks = points[even_indices(len(points), max(LANDMARKS, count + 1))]

    def affinity(some: Tensor) -> Tensor:
        return ((some @ landmarks.T - 1) / temperature).exp()

    weights = affinity(landmarks).fill_diagonal_(0)
    scale = weights.sum(1, keepdim=True).rsqrt()
    vectors = torch.linalg.eigh(scale * weights * scale.T).eigenvectors[:, -count:]
    labels = kmeans(vectors * (scale / scale.min()), count, seed=seed)
    if len(landmarks) == len(points):
        return labels
    members = normalize(one_hot(labels, count).double(), p=1, dim=0)
    return torch.cat([(affinity(some) @ members).argmax(1) for some in points.split(4096)])
