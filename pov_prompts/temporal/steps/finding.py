"""Finding the steps of one video, or of several videos of one task, with no labels."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import InputError, listed
from pov_prompts.temporal.clustering import Cuts, means, nearness, sampled_kmeans, spectral
from pov_prompts.temporal.features.extractors import shared_origin
from pov_prompts.temporal.features.rows import Features
from pov_prompts.temporal.graph import smooth
from pov_prompts.temporal.segments import Segment, runs
from pov_prompts.temporal.steps.step_model import StepModel

NODE_SECONDS = 0.25
VOTE_SECONDS = 0.8
VOTE_WEIGHT = 3.0
MAX_NODES = 50_000
MAX_STEPS = 200
MAX_VIDEOS = 500


def _sticky(videos: list[Tensor], count: int, seconds: float, seed: int) -> Tensor:
    """k-means, refined by letting each node's neighbours in time vote on its cluster."""

    def blurred(rows: Tensor, sigma: float) -> Tensor:
        return torch.cat([smooth(x, sigma / seconds) for x in rows.split([*map(len, videos)])])

    points = normalize(blurred(_unit(videos), NODE_SECONDS), dim=1)
    points -= points.mean(0)
    labels = sampled_kmeans(points, count, seed)
    for _ in range(4):
        scores = nearness(points, means(points, labels.numpy())[0])
        if scores.shape[1] == 1:
            break
        # Divide by the mean margin between the two nearest clusters, so that the vote does not
        # depend on the scale of the features.
        evidence = 2 * scores / (-scores.topk(2).values.diff().mean()).clamp(min=1e-12)
        beliefs = evidence.softmax(1)
        for _ in range(5):
            beliefs = (evidence + VOTE_WEIGHT * blurred(beliefs, VOTE_SECONDS)).softmax(1)
        if len(beliefs.argmax(1).unique()) < scores.shape[1]:
            break  # the vote would leave fewer steps than were asked for
        labels = beliefs.argmax(1)
    return labels


def _unit(videos: list[Tensor]) -> Tensor:
    return normalize(torch.cat(videos), dim=1)


def _ordered(videos: list[Tensor], count: int, *_: object) -> Tensor:
    units = (normalize(x, dim=1) for x in videos)
    return torch.cat([Cuts(x - x.mean(0)).into(count) for x in units])


def _chunks(videos: list[Tensor], count: int, *_: object) -> Tensor:
    return torch.cat([torch.arange(len(x)) * count // len(x) for x in videos])


def _random(videos: list[Tensor], count: int, _: float, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(count, (sum(map(len, videos)),), generator=generator)


# Each takes the videos' nodes [T, C], the number of steps, the seconds a node lasts and a seed.
_RIVALS: dict[str, Callable[[list[Tensor], int, float, int], Tensor]] = {
    "sticky": _sticky,
    "ordered": _ordered,
    "kmeans": lambda videos, count, _, seed: sampled_kmeans(_unit(videos), count, seed),
    "spectral": lambda videos, count, _, seed: spectral(torch.cat(videos), count, 0.5, seed=seed),
    "chunks": _chunks,
    "random": _random,
}
METHODS = ("auto", *_RIVALS)


def find_steps(
    features: Features, num_steps: int | None = None, *, method: str = "auto", seed: int = 0
) -> list[Segment]:
    """Cut a video into segments, each labelled with one of up to `num_steps` steps.

    Without `num_steps`, the number is estimated. Steps are numbered from 0 as they first appear,
    and may recur.
    """
    return find_shared_steps([features], num_steps, method=method, seed=seed)[0]


@cpu_by_default()
def find_shared_steps(
    videos: Sequence[Features], num_steps: int | None = None, *, method: str = "auto", seed: int = 0
) -> list[list[Segment]]:
    """Like `find_steps`, for several videos of one task. A step has the same number in them all.

    The numbers give the steps' usual order.
    """
    if method not in METHODS:
        raise InputError(f"Unknown method {method!r}. Choose from {listed(METHODS)}.")
    if num_steps is not None and not 1 <= num_steps <= MAX_STEPS:
        raise InputError(f"The number of steps must be from 1 to {MAX_STEPS}, not {num_steps}.")
    if not 1 <= len(videos) <= MAX_VIDEOS:
        raise InputError(f"Give from 1 to {MAX_VIDEOS} videos, not {len(videos):,}.")
    _, window = shared_origin(videos)
    wanted = max(NODE_SECONDS, sum(video.end - video.start for video in videos) / MAX_NODES)
    spacing = float(np.median([video.spacing for video in videos]))
    seconds = spacing * max(1, round(wanted / spacing))
    nodes, edges = zip(*(_nodes(video, seconds) for video in videos), strict=True)
    if method == "auto" or num_steps is None:
        model = StepModel.of(nodes, (window or 0) / seconds)
        num_steps = num_steps or model.choose_count()
    if method == "auto":
        labels = model.fit(num_steps, seed)
    else:
        labels = _RIVALS[method](list(nodes), num_steps, seconds, seed).numpy()
    by_video = np.split(labels, np.cumsum([len(x) for x in nodes])[:-1])
    return _in_usual_order(list(map(runs, by_video, edges, strict=False)))


def _nodes(features: Features, seconds: float) -> tuple[Tensor, NDArray]:
    """The mean features of each `seconds`, `[T, C]`, and their edges in time, `[T + 1]`."""
    first = features.times[0] - min(features.spacing, seconds) / 2
    count = int((features.times[-1] - first) / seconds) + 1
    edges = np.r_[features.start, first + seconds * np.arange(1, count), features.end]
    return features.resampled(seconds, count, first), edges


def _in_usual_order(videos: list[list[Segment]]) -> list[list[Segment]]:
    """Rename labels 0, 1, 2... by how far through a video each usually first appears."""
    entries = defaultdict(list)
    for segments in videos:
        start, end = segments[0].start, segments[-1].end
        for label, time in {s.label: s.start for s in reversed(segments)}.items():
            entries[label].append((time - start) / (end - start))
    order = sorted(entries, key=lambda label: (np.median(entries[label]), np.mean(entries[label])))
    return [[s._replace(label=order.index(s.label)) for s in segments] for segments in videos]
