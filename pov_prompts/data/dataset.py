"""Clips for a model: the rows of a manifest, or windows that slide along a long video."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import PathLike
from pov_prompts._utils.identity import job_hash
from pov_prompts.data.boxes import ROLES, check_boxes, read_boxes
from pov_prompts.data.cache import DecodedFrames, FrameCache
from pov_prompts.data.manifest import Row
from pov_prompts.data.transforms import Augmentation, Transform, decoding_size
from pov_prompts.data.video.frame_folder import FrameFolder
from pov_prompts.data.video.opening import LastVideo, open_video
from pov_prompts.data.video.timing import (
    ROUNDING,
    Size,
    VideoReader,
    on_screen,
    sample_times,
    stamp,
)

CACHE_BYTES = 2**31
MOST_PICTURES = 4
"""A folder's segment is cached for training if it has at most this many pictures per clip frame.

Caching a segment means decoding all of it. A video decodes the frames between the sampled ones
anyway, but in a folder they are extra work.
"""


class ClipDataset(Dataset):
    """Item i is `{"clip": uint8 [T, 3, H, W], "index": i}`, a frame from each of T equal parts.

    Args:
        size: Height and width.
        crop: Centre-crop to the clip's aspect ratio, in place of resizing the whole picture. A
            number keeps only that share of the centre, as in `Preprocessing`.
        rate: The lowest rate to sample frames at. From a row that is too long for that, the middle
            is used, or with augmentation a random part.
        augmentation: Without it, frames come from the middle of each part and the picture is
            centred. With it, both are drawn from torch's global generator.
        boxes: Add `"boxes": float32 [T, 3, 4]`: x1, y1, x2, y2 in the clip's pixels for the left
            hand, the right hand and the object; NaN where there is none.
        cache_bytes: The most memory for decoded frames, shared equally among the rows.
            A row that needs more than its share is decoded each time.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        num_frames: int,
        size: Size,
        *,
        crop: bool | float = False,
        rate: float | None = None,
        augmentation: Augmentation | None = None,
        boxes: bool = False,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        _check_shape(num_frames, size)
        self.rows, self.num_frames, self.size = list(rows), num_frames, (size[0], size[1])
        self.crop, self.augmentation, self.boxes = crop, augmentation, boxes
        self._longest = num_frames / rate if rate else math.inf
        self._cache = FrameCache(len(self.rows), cache_bytes)
        self._videos = LastVideo()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self.rows))[index]
        row = self.rows[index]
        if self.augmentation:
            positions = torch.rand(self.num_frames, device="cpu").numpy()
            transform = self.augmentation.draw(crop=self.crop)
        else:
            positions, transform = np.full(self.num_frames, 0.5), Transform(self.crop)
        try:
            segment = self._segment(index, positions)
            chosen = on_screen(segment.timestamps, self._times_in(segment.span, positions))
            frames = segment.frames[chosen]
            item = {"clip": transform.clip(frames, self.size), "index": index}
            if self.boxes:
                corners = np.full((self.num_frames, len(ROLES), 4), np.nan)
                if row.boxes:
                    corners = read_boxes(row.boxes).at(segment.timestamps[chosen])
                item["boxes"] = transform.boxes(corners, frames.shape[1:3], self.size)
        except InputError as error:
            raise InputError(row.locate(error)) from None
        return item

    def decoding_order(self) -> list[int]:
        """The indices by file and time. Read in this order, a file is decoded once for them all."""
        places = [(str(row.video), row.start or 0) for row in self.rows]
        return sorted(range(len(places)), key=places.__getitem__)

    def keys_of(self, indices: Sequence[int]) -> list[str]:
        """A cache key for each item, which changes with its files and with how it is sampled."""
        shape = (self.num_frames, self.size, self.crop, self._longest, self.augmentation)
        files = cache(_file_key)
        rows = (self.rows[index] for index in indices)
        return [
            job_hash(shape, files(r.video), r.start, r.end, r.fps, self.boxes and files(r.boxes))
            for r in rows
        ]

    def _times_in(self, span: tuple[float, float], positions: np.ndarray) -> np.ndarray:
        start, end = span
        # Too long to sample at `rate`, so use a part. `positions[0]` also sets where that part
        # starts.
        if (spare := end - start - self._longest) > 0:
            start += spare * float(positions[0])
            end = start + self._longest
        return sample_times(start, end, positions)

    def _segment(self, index: int, positions: np.ndarray) -> DecodedFrames:
        """Decode the frames at `positions`. When augmenting, decode the whole row if it fits.

        Later epochs sample other frames, and then find them in the cache.
        """
        row = self.rows[index]
        version = self._version(row, positions)
        if version is not None and (cached := self._cache.get(index, version)):
            return cached
        with self._videos.open(row.video, row.fps) as video:
            if self.boxes and row.boxes:
                check_boxes(row.boxes, video)
            start, end = span = video.span(row.start, row.end)
            min_scale = self.augmentation.min_scale if self.augmentation else 1.0
            size = decoding_size(video.size, self.size, crop=self.crop, min_scale=min_scale)
            room = 0 if version is None else self._cache.capacity(size)
            frames, keep = [], not self.augmentation
            if self.augmentation and (end - start) * video.fps < room:
                frames = list(islice(video.frames_between(start, end, size), room + 1))
                keep = len(frames) <= room
            if not (frames and keep):
                frames = list(video.frames_at(self._times_in(span, positions).tolist(), size))
        timestamps, pixels = zip(*frames, strict=True)
        segment = DecodedFrames(np.stack(pixels), np.array(timestamps), span)
        if keep and version is not None:
            self._cache.put(index, version, segment)
        return segment

    def _version(self, row: Row, positions: np.ndarray) -> int | None:
        """A stamp of the files that the row's cached frames come from, or None to cache nothing."""
        version = stamp(row.video)
        if not row.video.is_dir():
            return version
        folder = FrameFolder(row.video, row.fps)
        span = folder.span(row.start, row.end)
        if not self.augmentation:
            return folder.stamp(self._times_in(span, positions).tolist())
        times = folder.times_between(*span)
        return folder.stamp(times) if len(times) <= MOST_PICTURES * self.num_frames else None


def _file_key(path: Path | None) -> str | None:
    if path is None:
        return None
    return job_hash(
        path.name, [stamp(file) for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    )


def sliding_windows(video: VideoReader, window: float, stride: float) -> tuple[np.ndarray, float]:
    """The start of each window that ends inside the video, and the length of them all."""
    if not (0 < window < math.inf and ROUNDING < stride < math.inf):
        raise InputError(f"The window ({window}) and stride ({stride}) must be seconds above 0.")
    _, window = video.span(0, min(window, video.duration))
    return stride * np.arange(int((video.duration - window + ROUNDING) / stride) + 1), window


def sliding_clips(
    path: PathLike,
    num_frames: int,
    size: Size,
    window: float,
    stride: float,
    *,
    fps: float | None = None,
    crop: bool | float = False,
) -> Iterator[tuple[float, Tensor]]:
    """Yield the centre time and uint8 `[T, 3, H, W]` clip of each window, decoding the video once.

    Windows last `window` seconds, start every `stride` seconds from 0, and end inside the video; a
    shorter video gives one clip. Each equals the evaluation clip of that segment. Only the frames
    of unfinished windows are held. A folder of frames needs its `fps`.
    """
    _check_shape(num_frames, size)
    with open_video(path, fps) as video:
        starts, window = sliding_windows(video, window, stride)
        times = (starts[:, None] + sample_times(0, window, np.full(num_frames, 0.5))).ravel()
        order = times.argsort(kind="stable")
        frames = video.frames_at(times[order].tolist(), decoding_size(video.size, size, crop=crop))
        unfinished = defaultdict(list)
        for number, frame in zip(order // num_frames, frames, strict=True):
            unfinished[number].append(frame.pixels)
            if len(unfinished[number]) == num_frames:
                clip = Transform(crop).clip(np.stack(unfinished.pop(number)), (size[0], size[1]))
                yield float(starts[number] + window / 2), clip


def _check_shape(num_frames: int, size: Size) -> None:
    if min(num_frames, *size) < 1:
        raise InputError(f"A clip cannot have {num_frames} frames of size {size}.")
