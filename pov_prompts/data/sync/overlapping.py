"""Clips of overlapping windows, which share their frames."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.data.dataset import ClipDataset
from pov_prompts.data.manifest import Row
from pov_prompts.data.transforms import Transform, decoding_size
from pov_prompts.data.video.opening import LastVideo
from pov_prompts.data.video.timing import Size, sample_times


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
