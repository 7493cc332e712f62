"""Finding the steps of a video with no labels and no training."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.temporal.clustering import kmeans, spectral, spread
from pov_prompts.temporal.features import Features
from pov_prompts.temporal.graph import smooth
from pov_prompts.temporal.segments import Segment, runs

NODE_SECONDS = 0.25
VOTE_SECONDS = 0.8
VOTE_WEIGHT = 3.0
MAX_NODES = 50_000
MAX_STEPS = 200
SAMPLE = 2000


def _extended_kmeans(points: Tensor, count: int, seed: int) -> Tensor:
    """k-means on an even sample, after which every point joins its nearest centre."""
    sample = points[spread(len(points), SAMPLE)]
    return _costs(points, _centres(sample, kmeans(sample, count, seed=seed))).argmin(1)


def _centres(points: Tensor, labels: Tensor) -> Tensor:
    members = one_hot(labels.unique(return_inverse=True)[1]).float()
    return members.T @ points / members.sum(0)[:, None]


def _costs(points: Tensor, centres: Tensor) -> Tensor:
    """Squared distances `[T, K]`, less a constant for each point."""
    return centres.square().sum(1) - 2 * points @ centres.T


def _sticky(x: Tensor, count: int, seconds: float, seed: int) -> Tensor:
    """k-means, refined by letting each node's neighbours in time vote on its cluster."""
    points = normalize(smooth(normalize(x, dim=1), NODE_SECONDS / seconds), dim=1)
    points -= points.mean(0)
    labels = _extended_kmeans(points, count, seed)
    for _ in range(4):
        costs = _costs(points, _centres(points, labels))
        if costs.shape[1] == 1:
            break
        # In units of the usual lead of the best cluster, so that the scale of features drops out.
        lead = costs.topk(2, largest=False).values.diff().mean().clamp(min=1e-12)
        evidence = -2 * costs / lead
        beliefs = evidence.softmax(1)
        for _ in range(5):
            beliefs = (evidence + VOTE_WEIGHT * smooth(beliefs, VOTE_SECONDS / seconds)).softmax(1)
        if len(beliefs.argmax(1).unique()) < costs.shape[1]:
            break  # the vote would leave fewer steps than were asked for
        labels = beliefs.argmax(1)
    return labels


def _ordered(x: Tensor, count: int) -> Tensor:
    """The cuts into `count` stretches with the least variance in all. No step comes back."""
    points = normalize(x, dim=1)
    points -= points.mean(0)
    places = spread(len(x) + 1, SAMPLE)
    sums = torch.cat([points.new_zeros(1, x.shape[1]), points.cumsum(0)])[places]
    lengths = places[:, None] - places
    # What a stretch's own mean explains, by its end and its start.
    gains = (torch.cdist(sums, sums).square() / lengths).where(lengths > 0, -torch.inf)
    best, starts = gains[:, 0], []
    for _ in range(min(count, len(x)) - 1):
        best, start = (best + gains).max(1)
        starts.append(start)
    cuts, place = torch.zeros(len(x), dtype=torch.long), -1
    for start in reversed(starts):
        place = int(start[place])
        cuts[places[place]] = 1
    return cuts.cumsum(0)


# Each takes nodes [T, C], the number of steps, the seconds a node lasts and a seed.
METHODS: dict[str, Callable[[Tensor, int, float, int], Tensor]] = {
    "sticky": _sticky,
    "ordered": lambda x, count, *_: _ordered(x, count),
    "kmeans": lambda x, count, _, seed: _extended_kmeans(normalize(x, dim=1), count, seed),
    "spectral": lambda x, count, _, seed: spectral(x, count, 0.5, seed=seed),
    "chunks": lambda x, count, _, seed: torch.arange(len(x)) * count // len(x),
    "random": lambda x, count, _, seed: torch.randint(
        count, (len(x),), generator=torch.Generator().manual_seed(seed)
    ),
}


def find_steps(
    features: Features, num_steps: int = 7, *, method: str = "sticky", seed: int = 0
) -> list[Segment]:
    """Cut a video into segments, each one of up to `num_steps` steps, which may come back.

    Steps are numbered from 0 in the order in which they first appear.
    """
    if method not in METHODS:
        raise InputError(f"Unknown method {method!r}. Choose from {listed(METHODS)}.")
    check_count(num_steps)
    wanted = max(NODE_SECONDS, (features.end - features.start) / MAX_NODES)
    seconds = features.spacing * max(1, round(wanted / features.spacing))
    first = features.times[0] - features.spacing / 2
    count = int((features.times[-1] - first) / seconds) + 1
    labels = METHODS[method](features.resampled(seconds, count, first), num_steps, seconds, seed)
    edges = np.r_[features.start, first + seconds * np.arange(1, count), features.end]
    return in_order(runs(labels, edges))


def check_count(num_steps: int) -> None:
    if not 1 <= num_steps <= MAX_STEPS:
        raise InputError(f"The number of steps must be from 1 to {MAX_STEPS}, not {num_steps}.")


def in_order(segments: list[Segment]) -> list[Segment]:
    """Rename labels 0, 1, 2... in order of appearance."""
    numbers: dict[int, int] = {}
    return [s._replace(label=numbers.setdefault(s.label, len(numbers))) for s in segments]
