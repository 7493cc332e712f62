"""The default way to find steps, in one video or several.

This is k-means with a penalty for switching clusters. Each step has a mean feature. The cost of a
labelling is each node's squared distance from its step's mean, plus a penalty for each change of
step, so brief excursions to another step are not worth making. The cost has many local minima, so
the search is run from three initial labellings.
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

# The "grain" is the time scale below which changes count as noise. It is a share of the half-life
# of the features' autocorrelation. That share rises through SHARES as their node-to-node noise
# rises through JITTERS. The grain is also at least WINDOW_SHARE of the extractor's window.
JITTERS, SHARES = (0.005, 0.03), (0.06, 0.6)
WINDOW_SHARE = 0.5
# When the number of steps is estimated, each further step must lower the log of the cost by a
# price. The search stops PATIENCE counts after the best so far.
STEP_PRICE, LEAST_GAIN, MOST_CHOSEN = 2.2, 0.02, 40
PATIENCE = 4
# With several videos, a node's relative position in its video can be one more feature, which gets
# TIME_SHARE of the variance. ORDER_WEIGHT favours labellings whose steps come at the same position
# in every video.
TIME_SHARE, ORDER_WEIGHT = 0.1, 0.02
BLOCK = 3
ROUNDS = 4


def _half_life(videos: Sequence[Tensor]) -> float:
    """The lag, in nodes, at which the features' autocorrelation falls to half of that at lag 1."""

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
    """How noisy the features are from one node to the next, as a share of their total variance.

    It is the variance of the differences along their typical principal direction. Noise that is
    spread over many channels averages out in a distance, and so counts for little.
    """
    every = sum(map(len, videos)) // SAMPLE + 1
    changes = torch.cat([x[1::every] - x[:-1:every] for x in videos])
    gram = changes @ changes.T if len(changes) < changes.shape[1] else changes.T @ changes
    return float(
        gram.square().sum() / (2 * len(changes) * variance * gram.trace()).clamp(min=1e-30)
    )


def _blurred(x: Tensor, grain: float) -> Tensor:
    """Blur over `grain` nodes, less the half node on each side that a node already averages."""
    return smooth(x, max(grain - 0.5, 0.01))


@dataclass
class StepModel:
    """The cost of labellings of some videos, and the search for the cheapest.

    Build one with `of`. The nodes of all the videos are concatenated.

    Attributes:
        sharp: Centred unit vectors, `[T, C]`.
        x: The same, blurred over the grain and scaled to a variance of 1.
        lengths: The number of nodes in each video.
        penalty: The cost of a change, which is the grain in nodes.
    """

    sharp: Tensor
    x: Tensor
    lengths: list[int]
    penalty: float
    half_life: float

    @classmethod
    def of(cls, videos: Sequence[Tensor], window: float = 0.0) -> StepModel:
        """`videos` are `[T, C]`. `window` is the length of the extractor's clips, in nodes."""
        lengths = [len(x) for x in videos]
        sharp = normalize(torch.cat(list(videos)), dim=1)
        for x in sharp.split(lengths):
            x -= x.mean(0)  # A video's mean mostly reflects its camera, person and place.
        parts, variance = sharp.split(lengths), float(sharp.norm() ** 2 / len(sharp))
        half_life = _half_life(parts)
        share = float(np.interp(_jitter(parts, variance), JITTERS, SHARES))
        grain = max(share * half_life, WINDOW_SHARE * window)
        x = torch.cat([_blurred(part, grain) for part in parts])
        x /= (x.norm() / len(x) ** 0.5).clamp(min=1e-6)
        return cls(sharp, x, lengths, grain, half_life)

    def fit(self, count: int, seed: int) -> NDArray:
        """A step for each node. With several videos, relative time is also tried as a feature."""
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
        """Choose the number of steps by an information criterion.

        Neighbouring nodes are correlated, so the sample size is the number of half-lives, not of
        nodes.
        """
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
        """The cost with the labels blurred like the features.

        Otherwise the blurred transition between two steps would look like a step of its own.
        """
        members = one_hot(torch.from_numpy(labels)).float().split(self.lengths)
        basis = torch.linalg.qr(torch.cat([_blurred(part, self.penalty) for part in members])).Q
        return self._total(float((basis.T @ self.x).square().sum()), labels)

    def _total(self, explained: float, labels: NDArray) -> float:
        segments = sum(1 + np.count_nonzero(np.diff(part)) for part in self._split(labels))
        return float(max(len(labels) - explained, 0) + self.penalty * segments)

    def _split(self, rows: NDArray) -> list[NDArray]:
        return np.split(rows, np.cumsum(self.lengths)[:-1])

    def _refined(self, labels: NDArray) -> NDArray:
        """Alternate between updating the means and Viterbi decoding, unless a step would vanish."""
        for _ in range(ROUNDS):
            centres, labels = means(self.x, labels)
            evidence = self._split(nearness(self.x, centres).numpy())
            decoded = np.concatenate([viterbi_decode(part, self.penalty) for part in evidence])
            if len(np.unique(decoded)) < len(centres) or (decoded == labels).all():
                break
            labels = decoded
        return labels

    def _sharpened(self, labels: NDArray) -> NDArray:
        """Move each boundary to the position that best fits the unblurred features."""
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
        places = int(SAMPLE / len(self.lengths) ** 0.5)  # Memory grows with the square of this.
        return [Cuts(x, places) for x in self.x.split(self.lengths)]

    def _ordered(self, count: int) -> NDArray:
        """An initial labelling in which every video does each step once, in the same order."""
        return np.concatenate([cuts.into(count) for cuts in self._cuts])

    def _merged(self, count: int) -> NDArray:
        """An initial labelling: short blocks, merged by Ward's method into `count` groups."""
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
    """Ward's clustering, in which merging groups i and j costs `saved[i, j]` less.

    `saved: [N, N]` holds the change penalties that a merge would remove. Returns the merges in
    order, each as the group that is kept and the one that it absorbs.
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
        # Only these rows need a new nearest group. Any other pair that has become the cheapest
        # includes `kept`, and is found from its row.
        stale = np.r_[kept, np.flatnonzero((nearest == kept) | (nearest == gone))]
        nearest[stale] = (added[stale] - saved[stale]).argmin(1)
    return joins
