"""How much a picture changes over time."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pov_prompts.data.sync.traces import RATE, blurred, trace

THUMBNAIL = (32, 32)
"""Motion is measured at this size, where most of a sensor's noise has averaged out."""

IDLE_SHARE = 0.1
"""A window is idle if it has under this share of its recording's typical motion."""

CUT = 3.0
"""At a cut, the picture changes this many times as much as just before and after."""

_LEAST_CUT = 1.5
_ACTIVITY_SECONDS = 0.24
_LONGEST_REPEAT = 0.15
_BATCH = 32
_FAINTEST = 0.25


class Activity:
    """Tells the windows in which something happens from idle ones. Feed it thumbnails in order."""

    def __init__(self) -> None:
        self._times: list[float] = []
        self._amounts: list[float] = []
        self._last: tuple[float, np.ndarray | None] = (-math.inf, None)

    def add(self, time: float, thumbnail: np.ndarray) -> None:
        """Take a float `[h, w]` picture of grey levels from 0 to 255."""
        then, earlier = self._last
        if time < then + _ACTIVITY_SECONDS:
            return
        if earlier is not None:
            change = np.abs(thumbnail - earlier).ravel()
            # What most of the picture does is noise or flicker, unless the camera itself moves.
            noise = min(max(5 * np.partition(change, change.size // 2)[change.size // 2], 3), 20)
            self._times.append((then + time) / 2)
            self._amounts.append(math.sqrt(np.square(np.maximum(change - noise, 0)).mean()))
        self._last = (time, thumbnail)

    @property
    def still(self) -> bool:
        """Whether under a second of all that was seen rises above noise."""
        return sum(amount > _FAINTEST for amount in self._amounts) * _ACTIVITY_SECONDS < 1

    def idle(self, starts: Sequence[float] | np.ndarray, window: float) -> np.ndarray:
        """For each window, whether at least three quarters of it are next to still."""
        if not (self._times and len(starts)):
            return np.zeros(len(starts), bool)
        amounts = np.array(self._amounts)
        firsts = np.searchsorted(self._times, starts).clip(max=len(amounts) - 1)
        lasts = np.searchsorted(self._times, np.add(starts, window)).clip(min=firsts + 1)
        parts = (np.sort(amounts[first:last]) for first, last in zip(firsts, lasts, strict=True))
        levels = np.array([part[(len(part) - 1) * 3 // 4] for part in parts])
        # The level below which half of all motion lies, however much of the time is idle.
        rising = np.sort(levels)
        typical = rising[np.searchsorted(rising.cumsum(), rising.sum() / 2)]
        return levels < IDLE_SHARE * typical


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
        if self.activity.still:  # All that is left is the codec's pulse, which other videos share.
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
    """`[T + 1, h, w] -> [2, T]`: how far things move all over, and how much the liveliest spots do.

    The first is change over local contrast, which keeps a camera's speed apart from what it sees.
    """
    change = np.abs(np.diff(thumbnails, axis=0))
    contrast = np.square(np.gradient(thumbnails, axis=(1, 2))).sum(0)
    overall = 15 * (change / np.sqrt((contrast[1:] + contrast[:-1]) / 2 + 25)).mean((1, 2))
    return np.array([overall, np.square(np.square(change)).mean((1, 2)) ** 0.25])


def grey(pixels: np.ndarray) -> np.ndarray:
    """`[..., 3]` colours as float32 grey levels."""
    return pixels @ np.array([0.3, 0.59, 0.11], np.float32)
