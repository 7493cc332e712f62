"""The default way to find steps, in one video or several.

A step is a mean feature. A labelling costs each node's squared distance from its step's mean, plus
a penalty for each change of step. So a step comes back only where that is worth two changes.
The cost has many local minima, and the search starts from three different guesses.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from pov_prompts.temporal.clustering import SAMPLE, Cuts, means, nearness, sampled_kmeans
from pov_prompts.temporal.graph import smooth
from pov_prompts.temporal.segments import viterbi_decode

# What is briefer than a video's "grain" counts as noise. The grain is a share of the features'
# half-life that grows with their jitter, and at least a share of the extractor's window.
JITTERS, SHARES = (0.005, 0.03), (0.06, 0.6)
WINDOW_SHARE = 0.5
# When the number of steps is not given, each must lower the log of the cost by enough.
STEP_PRICE, LEAST_GAIN, MOST_CHOSEN = 2.2, 0.02, 40
PATIENCE = 4
# With several videos: time's share of the variance, and what steps gain by keeping to their time.
TIME_SHARE, ORDER_WEIGHT = 0.1, 0.02
BLOCK = 3
ROUNDS = 4


def _half_life(videos: Sequence[Tensor]) -> float:
    """The lag, in nodes, at which features are half as alike as neighbours are."""

    def likeness(lag: int) -> float:
        return sum(float(x[lag:].flatten() @ x[:-lag].flatten()) for x in videos)

    lag, before = 1, likeness(1)
    half = before / 2
    while half > 0:
        later = lag + 1 + lag // 3
        if (after := likeness(later)) <= half:
            return lag + (later - lag) * (before - half) / (before - after)
        lag, before = later, after
    return 1.0


def _jitter(videos: Sequence[Tensor], variance: float) -> float:
    """The variance from node to node in a typical direction of it, as a share of all variance.

    Noise that is spread over many channels averages out in a distance, and so counts for little.
    """
    every = sum(map(len, videos)) // SAMPLE + 1
    changes = torch.cat([x[1::every] - x[:-1:every] for x in videos])
    gram = changes @ changes.T if len(changes) < changes.shape[1] else changes.T @ changes
    return float(
        gram.square().sum() / (2 * len(changes) * variance * gram.trace()).clamp(min=1e-30)
    )


def _blurred(x: Tensor, grain: float) -> Tensor:
    """A node already reaches half a node to each side."""
    return smooth(x, max(grain - 0.5, 0.01))


@dataclass
class StepModel:
    """Build one with `of`. Nodes of all videos lie end to end.

    Attributes:
        sharp: Centred unit vectors, `[T, C]`.
        x: The same, blurred over the grain and scaled to a variance of 1.
        lengths: Each video's nodes.
        penalty: The cost of a change, which is the grain in nodes.
    """

    sharp: Tensor
    x: Tensor
    lengths: list[int]
    penalty: float
    half_life: float

    @classmethod
    def of(cls, videos: Sequence[Tensor], window: float = 0.0) -> "StepModel":
        """`videos` are `[T, C]`, and `window` is how many nodes' footage is behind each node."""
        lengths = [len(x) for x in videos]
        sharp = normalize(torch.cat(list(videos)), dim=1)
        for x in sharp.split(lengths):
            x -= x.mean(0)  # Much of what sets a video apart is its camera, person and place.
        parts, variance = sharp.split(lengths), float(sharp.norm() ** 2 / len(sharp))
        half_life = _half_life(parts)
        share = float(np.interp(_jitter(parts, variance), JITTERS, SHARES))
        grain = max(share * half_life, WINDOW_SHARE * window)
        x = torch.cat([_blurred(part, grain) for part in parts])
        x /= (x.norm() / len(x) ** 0.5).clamp(min=1e-6)
        return cls(sharp, x, lengths, grain, half_life)

    def fit(self, count: int, seed: int) -> NDArray:
        """A step for each node. Where videos keep to one order, their timing is evidence too."""
        found = [self._search(count, seed)]
        if len(self.lengths) > 1:
            x = torch.cat([self.x * (1 - TIME_SHARE) ** 0.5, self._progress * TIME_SHARE**0.5], 1)
            found.append(replace(self, x=x)._search(count, seed))
        return self._sharpened(min(found, key=self._cost_with_order))

    def _search(self, count: int, seed: int) -> NDArray:
        guesses = (self._ordered(count), self._merged(count), sampled_kmeans(self.x, count, seed))
        return min((self._refined(np.asarray(guess)) for guess in guesses), key=self.cost)

    @cached_property
    def _progress(self) -> Tensor:
        """How far through its video each node is, `[T, 1]`, with a variance of about 1."""
        return torch.cat([torch.linspace(-1, 1, n) for n in self.lengths])[:, None] * 3**0.5

    def _cost_with_order(self, labels: NDArray) -> float:
        usual, rows = means(self._progress, labels)
        scatter = float((self._progress - usual[rows]).square().mean())
        return self.cost(labels) * scatter**ORDER_WEIGHT

    def choose_count(self) -> int:
        """An information criterion, which takes each half-life as one observation."""
        price = max(STEP_PRICE * self.half_life / len(self.x), LEAST_GAIN)
        scores: list[float] = []
        for count in range(1, min(MOST_CHOSEN, len(self.x)) + 1):
            guess = min(self._merged(count), self._ordered(count), key=self.cost)
            scores.append(np.log(self._blurred_cost(self._sharpened(guess))) + price * count)
            if count - np.argmin(scores) > PATIENCE:
                break
        return int(np.argmin(scores)) + 1

    def cost(self, labels: NDArray) -> float:
        centres, labels = means(self.x, labels)
        explained = centres.square().sum(1).numpy() @ np.bincount(labels)
        return self._total(explained, labels)

    def _blurred_cost(self, labels: NDArray) -> float:
        """With the labels blurred like the features, so that a transition earns no step."""
        members = one_hot(torch.from_numpy(labels)).float().split(self.lengths)
        basis = torch.linalg.qr(torch.cat([_blurred(part, self.penalty) for part in members])).Q
        return self._total(float((basis.T @ self.x).square().sum()), labels)

    def _total(self, explained: float, labels: NDArray) -> float:
        segments = sum(1 + np.count_nonzero(np.diff(part)) for part in self._split(labels))
        return float(max(len(labels) - explained, 0) + self.penalty * segments)

    def _split(self, rows: NDArray) -> list[NDArray]:
        return np.split(rows, np.cumsum(self.lengths)[:-1])

    def _refined(self, labels: NDArray) -> NDArray:
        """Take turns at the steps' means and at Viterbi decoding, unless a step would be lost."""
        for _ in range(ROUNDS):
            centres, labels = means(self.x, labels)
            evidence = self._split(nearness(self.x, centres).numpy())
            decoded = np.concatenate([viterbi_decode(part, self.penalty) for part in evidence])
            if len(np.unique(decoded)) < len(centres) or (decoded == labels).all():
                break
            labels = decoded
        return labels

    def _sharpened(self, labels: NDArray) -> NDArray:
        """Move each change to where the unblurred features put it."""
        centres, labels = means(self.sharp, labels)
        evidence = nearness(self.sharp, centres).numpy()
        for own, rows in zip(self._split(labels), self._split(evidence), strict=True):
            start, cuts = 0, [*np.flatnonzero(np.diff(own)) + 1, len(own)]
            for cut, end in pairwise(cuts):
                before, after = own[cut - 1], own[cut]
                lead = (rows[start : end - 1, before] - rows[start : end - 1, after]).cumsum()
                moved = start + 1 + lead.argmax()
                own[start:moved], own[moved:end], start = before, after, moved
        return labels

    @cached_property
    def _cuts(self) -> list[Cuts]:
        places = int(SAMPLE / len(self.lengths) ** 0.5)  # Each takes memory for all pairs.
        return [Cuts(x, places) for x in self.x.split(self.lengths)]

    def _ordered(self, count: int) -> NDArray:
        """The guess that every video does each step once, in the same order."""
        return np.concatenate([cuts.into(count) for cuts in self._cuts])

    def _merged(self, count: int) -> NDArray:
        """The guess that comes of joining brief blocks, cheapest first, until `count` are left."""
        blocks, joins = self._joins
        groups = np.arange(blocks[-1] + 1)
        for kept, gone in joins[: max(len(groups) - count, 0)]:
            groups[groups == gone] = kept
        return groups[blocks]

    @cached_property
    def _joins(self) -> tuple[NDArray, list[tuple[int, int]]]:
        size = max(min(BLOCK, round(self.penalty)), len(self.x) // SAMPLE + 1)
        places = np.concatenate([np.arange(length) for length in self.lengths])
        starts = places % size == 0
        centres, blocks = means(self.x, starts.cumsum())
        saved = np.diag(self.penalty * (places[starts][1:] > 0), 1)
        return blocks, ward_joins(centres, np.bincount(blocks), saved + saved.T)


def ward_joins(centres: Tensor, sizes: NDArray, saved: NDArray) -> list[tuple[int, int]]:
    """Ward's clustering, where joining two groups also earns what `saved: [N, N]` has between them.

    Returns the joins in order, each as the group that is kept and the one that it takes in.
    """
    sizes, saved, rows = sizes.astype(float), saved.copy(), np.arange(len(sizes))
    added = torch.cdist(centres, centres).square().numpy() / (1 / sizes + 1 / sizes[:, None])
    np.fill_diagonal(added, np.inf)
    nearest, joins = (added - saved).argmin(1), []
    for _ in range(len(sizes) - 1):
        kept = int((added[rows, nearest] - saved[rows, nearest]).argmin())
        gone = int(nearest[kept])
        joins.append((kept, gone))
        total = (sizes[kept] + sizes) * added[kept] + (sizes[gone] + sizes) * added[gone]
        sizes[kept] += sizes[gone]
        added[kept] = added[:, kept] = (total - sizes * added[kept, gone]) / (sizes[kept] + sizes)
        added[gone] = added[:, gone] = np.inf
        saved[kept] = saved[:, kept] = saved[kept] + saved[gone]
        nearest[gone] = -1
        # A pair that has become the cheapest is found from the row of `kept`.
        stale = np.r_[kept, np.flatnonzero((nearest == kept) | (nearest == gone))]
        nearest[stale] = (added[stale] - saved[stale]).argmin(1)
    return joins
