"""Reading a folder of numbered pictures as a video."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pov_prompts.data.footage import Footage, Frame, Size, on_screen, stamp
from pov_prompts.errors import InputError

PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")

ASSUMED_FPS = 30.0
"""Spaces the frames of a folder that is read whole, where the rate changes nothing."""


class FrameFolder(Footage):
    """With `fps`, frame number n is at (n - the first number) / fps; without, all are even."""

    def __init__(self, path: Path, fps: float | None = None) -> None:
        self.path, self.fps, self._timed = path, fps or ASSUMED_FPS, fps is not None
        self._names, numbers = _list_frames(path, stamp(path))
        if not self._timed:
            numbers = np.arange(len(self._names))
        elif numbers is None:
            raise InputError(f"the names in {path} hold several numbers that change. Keep one.")
        self._times = (numbers - numbers[0]) / self.fps
        self.duration = float(self._times[-1]) + 1 / self.fps
        self.size = self._load(0, None).shape[:2]

    def close(self) -> None:
        pass

    def require_rate(self) -> None:
        """Raise unless times in this folder mean something."""
        if not self._timed:
            raise InputError(
                f"{self.path} is a folder of frames, so times and boxes need its frame rate. "
                "Give it in the manifest's 'fps' column."
            )

    def span(self, start: float | None, end: float | None) -> tuple[float, float]:
        if start or end is not None:
            self.require_rate()
        return super().span(start, end)

    def frames_at(self, times: Sequence[float], size: Size | None = None) -> Iterator[Frame]:
        previous = None
        for index in on_screen(self._times, times).tolist():
            if index != previous:
                previous = index
                frame = Frame(float(self._times[index]), self._load(index, size or self.size))
            yield frame

    def _load(self, index: int, size: Size | None) -> np.ndarray:
        file = self.path / self._names[index]
        try:
            with Image.open(file) as stored:
                if size:
                    stored.draft("RGB", (max(size), max(size)))
                image = ImageOps.exif_transpose(stored)
        except (OSError, Image.DecompressionBombError) as error:
            raise InputError(f"{file} cannot be decoded: {error}.") from None
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("RGB")
        return np.array(image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image)


def is_picture(name: str) -> bool:
    """Whether a file name is that of a frame. Hidden files are not."""
    return name.lower().endswith(PICTURES) and not name.startswith(".")


@lru_cache(maxsize=256)
def _list_frames(folder: Path, version: int) -> tuple[list[str], np.ndarray | None]:
    """The pictures in order, and their frame numbers if the names make those clear."""
    named: dict[tuple[int, ...], str] = {}
    try:
        names = sorted(filter(is_picture, os.listdir(folder)))  # noqa: PTH208 (no Path per frame)
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    if not names:
        raise InputError(f"{folder} has no picture: it holds no {', '.join(PICTURES)} file.")
    for name in names:
        key = tuple(map(int, re.findall(r"\d+", name)))
        if not key or named.setdefault(key, name) != name:
            fault = f"has the same number as {named[key]!r}" if key else "has no number"
            raise InputError(f"the frames in {folder} have no clear order: {name!r} {fault}.")
    keys = sorted(named)
    changing = [column for column in zip(*keys, strict=False) if len(set(column)) > 1] or [(0,)]
    clear = len(changing) == 1 and len(set(changing[0])) == len(keys)
    return [named[key] for key in keys], np.array(changing[0], float) if clear else None
