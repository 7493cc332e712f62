"""Labelled time intervals, and conversion to and from frame labels. The end is excluded."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Segment(NamedTuple):
    """A label from `start` up to `end`, in seconds or in frames, with a confidence."""

    start: float
    end: float
    label: Any
    score: float = 1.0


def runs(labels: ArrayLike, edges: ArrayLike | None = None) -> list[Segment]:
    """A segment for each run of equal `labels: [T]`, timed by `edges: [T + 1]` or by index."""
    values = np.asarray(labels)
    if not len(values):
        return []
    cuts = np.r_[0, np.flatnonzero(values[1:] != values[:-1]) + 1, len(values)]
    bounds = (cuts if edges is None else np.asarray(edges)[cuts]).tolist()
    return list(map(Segment, bounds, bounds[1:], values[cuts[:-1]].tolist(), strict=False))


def labels_at(segments: Sequence[Segment], times: ArrayLike, background: int = 0) -> NDArray:
    """The integer label at each of the rising `times`. Where segments overlap, the shortest."""
    times = np.asarray(times)
    labels = np.full(len(times), background)
    for segment in sorted(segments, key=lambda s: s.start - s.end):
        labels[slice(*times.searchsorted(segment[:2]))] = segment.label
    return labels


def without(segments: Sequence[Segment], label: Hashable) -> list[Segment]:
    return [segment for segment in segments if segment.label != label]


def viterbi_decode(evidence: NDArray, penalty: float) -> NDArray:
    """The label path that maximises the sum of `evidence: [T, K]`, less `penalty` per change."""
    totals = evidence.astype(float)
    for row in range(1, len(totals)):
        totals[row] += np.maximum(totals[row - 1], totals[row - 1].max() - penalty)
    labels, best = totals.argmax(1), totals.max(1)
    for row in reversed(range(len(totals) - 1)):
        if totals[row, labels[row + 1]] >= best[row] - penalty:
            labels[row] = labels[row + 1]
    return labels


def spans(segments: Sequence[Segment]) -> NDArray:
    """Starts and ends, `[N, 2]`."""
    return np.array([segment[:2] for segment in segments], dtype=float).reshape(-1, 2)


def tiou(first: NDArray, second: NDArray) -> NDArray:
    """Overlap over union for each pair of intervals: `[N, 2], [M, 2] -> [N, M]`."""
    (start, end), (other_start, other_end) = first.T[:, :, None], second.T
    overlap = (np.minimum(end, other_end) - np.maximum(start, other_start)).clip(min=0)
    return overlap / (end - start + other_end - other_start - overlap).clip(min=1e-12)
