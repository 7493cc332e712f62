"""Telling cameras apart by what stays still in their pictures."""

import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count as numbers

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.extras import naming_extras
from pov_prompts._utils.progress import track
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.data.video.opening import open_row
from pov_prompts.data.video.timing import sample_times

with naming_extras():
    from scipy.optimize import linear_sum_assignment
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA
    from sklearn.metrics import silhouette_score

MOST_CAMERAS = 16
"""The largest count that is tried when nothing gives one."""

SAMPLE = 3_000
"""The most videos that the groups are fitted to. The others join the nearest."""

_FRAMES, _GRID, _CELL = 4, 8, 4
_EDGES = 4 * _GRID**2
_COLOR_WEIGHT = 0.7
_DIMENSIONS = 24
_LEAST_GAP = 0.27
"""Clusters of one camera's videos usually differ by less than this, as `_edge_gap` measures it."""

_SUBGROUPS = 4
"""A group is tested by dividing it into this many. Halving it misses cameras that look alike."""


@dataclass
class Grouping:
    """A manifest's rows, each with a view.

    Attributes:
        views: The names of the new views.
        basis: Where the number of views came from: `given`, `events` or `pictures`.
    """

    rows: list[Row]
    views: list[str]
    basis: str


def group_by_camera(manifest: Manifest, count: int | None = None) -> Grouping:
    """Give a view to each row that has none.

    Rows of one video get the same view, and the videos of one event get different ones. Without
    `count`, the number of views is that of the largest event's videos, or else is guessed from the
    pictures. Unless every video is in an event of that size, a number that may have put two
    cameras in one view is refused.
    """
    named = {row.video: row.view for row in manifest.rows if row.view}
    rows = [row for row in manifest.rows if row.video not in named]
    if not rows:
        raise InputError(f"Every video in {manifest.path} already has a view.")
    videos = list({row.video: row for row in rows}.values())
    places = {row.video: place for place, row in enumerate(videos)}
    events = defaultdict(set)
    for row in rows:
        if row.moment:
            events[row.moment].add(places[row.video])
    largest = max(events, key=lambda event: len(events[event]), default=("", ""))
    least = len(events.get(largest, [0]))

    if count is None:
        count, basis = (least, "events") if least > 1 else (None, "pictures")
    elif least <= count <= len(videos):
        basis = "given"
    elif count < least and least > 1:
        raise InputError(
            f"{manifest.path}: event {largest[1]!r} has {least} videos, which cannot come from "
            f"{count} cameras. Raise --count, or correct the 'event' column."
        )
    else:
        raise InputError(f"{manifest.path} has {len(videos)} videos to group, not {count} groups.")

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        looks = np.stack(list(track(pool.map(describe, videos), "looking", len(videos))))
    groups = assign(looks, [sorted(members) for members in events.values()], count).tolist()
    in_full_events = {video for event in events.values() if len(event) == least for video in event}
    is_confirmed = basis == "given" or (basis == "events" and len(in_full_events) == len(videos))
    if not is_confirmed and may_merge_cameras(looks, np.array(groups)):
        raise InputError(
            f"Cannot tell how many cameras filmed {manifest.path}. The best guess is "
            f"{len(set(groups))}, but then videos with different backgrounds share a view. Give "
            "the number of cameras with --count."
        )
    taken = set(named.values())
    free = (name for number in numbers() if (name := f"view{number}") not in taken)
    names = dict(zip(dict.fromkeys(groups), free, strict=False))
    named |= {row.video: names[group] for row, group in zip(videos, groups, strict=True)}
    rows = [replace(row, view=row.view or named[row.video]) for row in manifest.rows]
    return Grouping(rows, list(names.values()), basis)


def describe(row: Row) -> np.ndarray:
    """A vector that describes the background: static edges, then mean colours, on a coarse grid."""
    with open_row(row) as video:
        times = sample_times(0, video.duration, np.full(_FRAMES, 0.5))
        frames = video.read(times.tolist(), (_GRID * _CELL,) * 2).astype(np.float32) / 255
    down, across = np.gradient(frames.mean(3), axis=(1, 2))
    edges = np.abs(np.stack([across, down, across + down, across - down], -1)).min(0)

    def cells(picture: np.ndarray) -> np.ndarray:
        return picture.reshape(_GRID, _CELL, _GRID, _CELL, -1).mean((1, 3)).ravel()

    return np.concatenate([np.log(cells(edges) + 0.005), cells(frames.mean(0))])


def assign(looks: np.ndarray, events: Sequence[list[int]], count: int | None) -> np.ndarray:
    """Cluster `looks`, a `describe` vector for each video, and return each video's group.

    Each of `events` lists videos that were filmed together, and so must get different groups.
    """
    if len(looks) == 1:
        return np.zeros(1, int)
    sample = np.random.default_rng(0).permutation(len(looks))[: max(SAMPLE, count or 0)]
    points = _embed(looks, sample)
    count = count or _guess_count(points[sample], looks[sample, :_EDGES])
    distances = _kmeans(points[sample], count).transform(points) ** 2
    groups = np.full(len(looks), -1)
    for event in map(np.array, sorted(events, key=len, reverse=True)):
        waiting = event[groups[event] < 0]  # A long video is in many events, and placed once.
        unused = np.setdiff1d(np.arange(distances.shape[1]), groups[event])
        placed, choices = linear_sum_assignment(distances[np.ix_(waiting, unused)])
        groups[waiting[placed]] = unused[choices]
    return np.where(groups < 0, distances.argmin(1), groups)


def may_merge_cameras(looks: np.ndarray, groups: np.ndarray) -> bool:
    """Whether the videos of some group differ among themselves as much as cameras do.

    A single camera that was moved between takes can look the same, so this is only a doubt.
    """
    for group in np.unique(groups):
        own = np.random.default_rng(0).permutation(looks[groups == group])[:SAMPLE]
        if len(np.unique(own, axis=0)) > 1:
            points = _embed(own, np.arange(len(own)))
            count = min(_SUBGROUPS, len(np.unique(points, axis=0)))
            between = _edge_gap(points, own[:, :_EDGES], count) ** 2
            within = own[:, :_EDGES].var(0).mean() - between
            # Small clusters differ by chance. As in an analysis of variance, take that part off.
            if between - within * (count - 1) / max(len(own) - count, 1) >= _LEAST_GAP**2:
                return True
    return False


def _embed(looks: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Weigh edges against colours, and keep the main directions in which videos differ."""
    spread = looks[sample].std(0)
    if not spread.any():
        return looks[:, :1]
    weights = np.ones_like(spread)
    weights[_EDGES:] /= spread[_EDGES:] + 1e-3
    for part, share in ((np.s_[:_EDGES], 1), (np.s_[_EDGES:], _COLOR_WEIGHT)):
        weights[part] *= share / max(float(np.linalg.norm(weights[part] * spread[part])), 1e-3)
    axes = PCA(min(_DIMENSIONS, len(sample)), random_state=0).fit(looks[sample] * weights)
    return looks @ (axes.components_ * weights).T


def _kmeans(points: np.ndarray, count: int) -> KMeans:
    return KMeans(count, n_init=10, random_state=0).fit(points)


def _edge_gap(points: np.ndarray, edges: np.ndarray, count: int) -> float:
    """Cluster the videos, and give the standard deviation of their edges between the clusters."""
    _, clusters = np.unique(_kmeans(points, count).labels_, return_inverse=True)
    means = np.stack([edges[clusters == cluster].mean(0) for cluster in np.unique(clusters)])
    return float(np.sqrt(means[clusters].var(0).mean()))


def _guess_count(points: np.ndarray, edges: np.ndarray) -> int:
    """One if the best two groups look alike, or else the count with the best silhouette."""
    distinct = len(np.unique(points, axis=0))
    if distinct == 1 or _edge_gap(points, edges, 2) < _LEAST_GAP:
        return 1
    counts = range(2, min(MOST_CAMERAS, distinct, len(points) - 1) + 1)
    return max(
        counts, key=lambda n: silhouette_score(points, _kmeans(points, n).labels_), default=2
    )
