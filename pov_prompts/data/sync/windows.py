"""Where to put windows in a take: not across a cut, and not where nothing happens."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from pov_prompts.data.manifest import Row
from pov_prompts.data.sync.takes import SyncedVideo

Span = tuple[float, float]

MOST_MOMENTS = 1000
"""The most windows that `active_windows` cuts from a camera."""

SLIVER = 1 / 3
"""Footage under this share of a window is too short to show an action."""


def spread(start: float, end: float, window: float, stride: float) -> list[Span]:
    """Even windows from `start` to `end`, at most `stride` apart. A short span is one window."""
    window = min(window, end - start)
    count = math.ceil((end - start - window) / stride - 1e-6) + 1
    return [(first, first + window) for first in np.linspace(start, end - window, count).tolist()]


def active_spans(camera: SyncedVideo, window: float) -> list[Span]:
    """What is left of a camera's time without its idle stretches of a window or more."""
    idle = np.ravel(camera.recording.motion.activity.idle(window))
    edges = np.r_[camera.start, camera.clock.shared(idle), camera.end].reshape(-1, 2).tolist()
    return [(a, b) for a, b in edges if b - a >= SLIVER * window or len(edges) == 1]


def shots(take: Sequence[SyncedVideo], window: float, *, skip_idle: bool = True) -> list[Span]:
    """The stretches in which some camera sees motion, and none starts, stops or has a cut."""
    edges, spans = [], []
    for camera in take:
        cuts = np.r_[-np.inf, camera.clock.shared(camera.recording.motion.cuts()), np.inf]
        # Many jumps close together are camera shake, not cuts.
        apart = np.diff(cuts) >= SLIVER * window
        edges += [camera.start, camera.end, *cuts[1:-1][apart[1:] & apart[:-1]].tolist()]
        spans += active_spans(camera, window) if skip_idle else [(camera.start, camera.end)]
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            start, end = joined[-1][0], max(end, joined.pop()[1])
        joined.append((start, end))
    found = []
    for start, end in joined:
        pieces = pairwise(sorted({start, end, *(edge for edge in edges if start < edge < end)}))
        found += [(a, b) for a, b in pieces if b - a >= SLIVER * window] or [(start, end)]
    return found


def row_of(camera: SyncedVideo, span: Span) -> Row:
    """The camera's row for a span of the take's time."""
    start, end = (round(camera.clock.own(time), 3) for time in span)
    return replace(camera.row, start=max(0.0, start), end=end)


def active_windows(take: Sequence[SyncedVideo], window: float, event: str | None) -> list[Row]:
    """Half-overlapping windows, with a row for each camera that sees motion in one.

    The rows of a window share an event, named by `event` and a time. A long take is thinned evenly
    to `MOST_MOMENTS`.
    """
    spans = [span for shot in shots(take, window) for span in spread(*shot, window, window / 2)]
    kept = np.linspace(0, len(spans) - 1, min(len(spans), MOST_MOMENTS)).round().astype(int)
    active = [active_spans(camera, window) for camera in take]
    return [
        replace(row_of(camera, (start, end)), event=event and f"{event}@{start:.3f}")
        for start, end in (spans[index] for index in kept)
        for camera, moving in zip(take, active, strict=True)
        if camera.start <= start + 1e-6 and end <= camera.end + 1e-6
        if any(first < end and start < last for first, last in moving)
    ]
