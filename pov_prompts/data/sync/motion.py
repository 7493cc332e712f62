"""How much a picture changes over time."""

import math
from collections.abc import Iterable
from itertools import islice

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pov_prompts.data.sync.traces import RATE, blurred, trace

THUMBNAIL = (32, 32)
"""Motion is measured at this size, where most of a sensor's noise has averaged out."""

IDLE_SHARE = 0.05
"""A stretch is idle if it has under this share of its recording's typical motion."""

CUT = 3.0
"""At a cut, the picture changes this many times as much as just before and after."""

_LEAST_CUT = 1.5
_ACTIVITY_SECONDS = 0.24
_LONGEST_REPEAT = 0.15
_BATCH = 32
_FAINTEST = 0.25


class Activity:
    """How much moves, beyond noise, in each quarter of a second. Feed it thumbnails in order."""

    def __init__(self) -> None:
        self._times: list[float] = []
        self._amounts: list[float] = []
        self._earlier: np.ndarray | None = None

    def add(self, time: float, thumbnail: np.ndarray) -> None:
        """Take a float `[h, w]` picture of grey levels from 0 to 255."""
        if self._times and time < self._times[-1] + _ACTIVITY_SECONDS:
            return
        if self._earlier is not None:
            change = np.abs(thumbnail - self._earlier).ravel()
            # Estimate noise and flicker from the median change. It is capped, since a moving camera
            # changes every pixel.
            noise = min(max(5 * np.partition(change, change.size // 2)[change.size // 2], 3), 20)
            self._amounts.append(math.sqrt(np.square(np.maximum(change - noise, 0)).mean()))
        self._times.append(time)
        self._earlier = thumbnail

    @property
    def still(self) -> bool:
        """Whether under a second of all that was seen rises above noise."""
        return sum(amount > _FAINTEST for amount in self._amounts) * _ACTIVITY_SECONDS < 1

    def idle(self, shortest: float) -> list[tuple[float, float]]:
        """The start and end of each nearly still stretch of `shortest` seconds or more."""
        if not self._amounts:
            return []
        # A median, so that a cut or a blink neither counts as motion nor breaks a stretch.
        levels = np.median(sliding_window_view(np.pad(self._amounts, 1, "edge"), 3), axis=1)
        # The typical level is a median weighted by motion, so long idle times do not pull it down.
        rising = np.sort(levels)
        typical = rising[np.searchsorted(rising.cumsum(), rising.sum() / 2)]
        quiet = np.r_[False, levels < IDLE_SHARE * typical, False]
        stretches = np.array(self._times)[np.flatnonzero(np.diff(quiet))].reshape(-1, 2)
        return [(start, end) for start, end in stretches.tolist() if end - start >= shortest]


class Motion:
    """The change from each frame to the next. It keeps three numbers a frame, and no picture.

    Args:
        frames: Each frame's time and its uint8 `[h, w, 3]` thumbnail.
    """

    def __init__(self, frames: Iterable[tuple[float, np.ndarray]]) -> None:
        self.activity = Activity()
        times, changes, frames = [], [], iter(frames)
        thumbnails = None
        while batch := list(islice(frames, _BATCH)):
            new = grey(np.stack([pixels for _, pixels in batch]))
            thumbnails = np.concatenate([new[:1] if thumbnails is None else thumbnails[-1:], new])
            changes.append(_changes(thumbnails))
            for (time, _), thumbnail in zip(batch, new, strict=True):
                times.append(time)
                self.activity.add(time, thumbnail)
        self.times, self.changes = np.array(times), np.concatenate(changes, 1, dtype=float)

    def trace(self, start: float) -> np.ndarray:
        """The trace from `start` on."""
        edges = np.arange(start - 0.5 / RATE, self.times[-1], 1 / RATE)
        # A still video changes only at keyframes, and that rhythm would match unrelated videos.
        if self.activity.still:
            return np.zeros((0, 0))
        fresh = self._fresh()
        # Summed change is resampled, so that any frame rate, steady or not, gives the same curve.
        sums = [np.interp(edges, self.times[fresh], row.cumsum()[fresh]) for row in self.changes]
        speeds = [blurred(RATE * np.diff(row), 0.025) for row in sums]
        return trace(np.log(np.add(speeds, 0.5)), scales=(0.07, 0.2, 0.5), memory=0.2)

    def cuts(self) -> np.ndarray:
        """The times at which the picture jumps, as at an edit or between episodes in one file."""
        around = np.maximum(*self._neighbours())
        return self.times[self.changes[0] > np.maximum(CUT * around, _LEAST_CUT)]

    def _fresh(self) -> np.ndarray:
        """False for a frame that repeats the last amid motion, as when a frame rate was raised."""
        return self.changes[0] >= 0.1 * np.minimum(*self._neighbours())

    def _neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """The largest change shortly before each frame, and shortly after it."""
        change = self.changes[0]
        reach = max(1, round(_LONGEST_REPEAT * (len(change) - 1) / (np.ptp(self.times) or 1)))
        most = sliding_window_view(np.pad(change, reach), reach).max(1)
        return most[: len(change)], most[reach + 1 :]


def _changes(thumbnails: np.ndarray) -> np.ndarray:
    """`[T + 1, h, w] -> [2, T]`: the motion of the whole picture, and of its most active spots.

    The first is the frame difference divided by local contrast, so that it measures speed and not
    how textured the scene is.
    """
    change = np.abs(np.diff(thumbnails, axis=0))
    contrast = np.square(np.gradient(thumbnails, axis=(1, 2))).sum(0)
    overall = 15 * (change / np.sqrt((contrast[1:] + contrast[:-1]) / 2 + 25)).mean((1, 2))
    return np.array([overall, np.square(np.square(change)).mean((1, 2)) ** 0.25])


def grey(pixels: np.ndarray) -> np.ndarray:
    """`[..., 3]` colours as float32 grey levels."""
    return pixels @ np.array([0.3, 0.59, 0.11], np.float32)
