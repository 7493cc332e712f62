"""Clips of overlapping windows, which share their frames."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.data.dataset import ClipDataset
from pov_prompts.data.manifest import Row
from pov_prompts.data.transforms import Transform, decoding_size
from pov_prompts.data.video.opening import LastVideo
from pov_prompts.data.video.timing import Size, sample_times


class Window(NamedTuple):
    """The start and end of what a window shows, and of the time that its label is used for."""

    shown: tuple[float, float]
    covered: tuple[float, float]


def aligned_windows(
    span: tuple[float, float], lengths: Sequence[float], num_frames: int, stride: float
) -> list[Window]:
    """Sliding windows of each length within `span`, in order, placed so that they share frames.

    Each length's frames lie on a grid, and all the grids have a point in common. Windows move by
    whole frames, about `stride` of their length. The first and the last of a length stop less than
    a frame from the span's edges, and cover the rest. A span that is too short is one window.
    """
    (start, end), windows = span, set()
    shared = start + min(max(lengths), end - start) / num_frames / 2
    for length in lengths:
        step = length / num_frames
        origin = start + (shared - step / 2 - start + 1e-9) % step
        if (last := math.floor((end - length - origin) / step + 1e-6)) < 0:
            origin, length, last = (
                max(start, (start + end - length) / 2),
                min(length, end - start),
                0,
            )
        for place in {*range(0, last, max(1, round(stride * num_frames))), last}:
            shown = (origin + place * step, origin + place * step + length)
            windows.add(
                Window(shown, (shown[0] if place else start, shown[1] if place < last else end))
            )
    return sorted(windows)


class OverlappingClips(ClipDataset):
    """The evaluation clips of timed rows of one video.

    Read in `decoding_order`, each frame is decoded and resized once, however many windows show it.
    Only the frames within the current window are held.
    """

    def __init__(
        self, rows: Sequence[Row], num_frames: int, size: Size, *, crop: bool | float
    ) -> None:
        super().__init__(rows, num_frames, size, crop=crop, cache_bytes=0)
        middles = np.full(num_frames, 0.5)
        self._times = np.array([sample_times(r.start or 0, r.end or 0, middles) for r in rows])
        self._wanted = np.unique(self._times)
        self._held: dict[float, Tensor] = {}
        self._video = LastVideo()

    def __getitem__(self, index: int) -> dict[str, Any]:
        row, times = self.rows[index], self._times[index].tolist()
        start = row.start or 0
        self._held = {time: frame for time, frame in self._held.items() if time >= start}
        # Decoding never has to go back if it also takes what later windows want of this stretch.
        wanted = self._wanted[slice(*self._wanted.searchsorted([start, times[-1] + 1e-9]))]
        if missing := [time for time in wanted.tolist() if time not in self._held]:
            try:
                self._held |= zip(missing, self._read(row, missing), strict=True)
            except InputError as error:
                raise InputError(row.locate(error)) from None
        return {"clip": torch.stack([self._held[time] for time in times]), "index": index}

    def _read(self, row: Row, times: list[float]) -> list[Tensor]:
        with self._video.open(row.video, row.fps) as video:
            frames = list(
                video.frames_at(times, decoding_size(video.size, self.size, crop=self.crop))
            )
        distinct = dict(frames)
        resized = Transform(self.crop).clip(np.stack(list(distinct.values())), self.size)
        by_time = dict(zip(distinct, resized, strict=True))
        return [by_time[frame.time] for frame in frames]
