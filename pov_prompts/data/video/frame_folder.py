"""Reading a folder of numbered pictures as a video."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from pov_prompts._utils.errors import InputError
from pov_prompts.data.video.timing import Footage, Frame, Size, on_screen, stamp

PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")

ASSUMED_FPS = 30.0
"""Spaces the frames of a folder that is read whole, where the rate changes nothing."""

_REMEMBERED_FOLDERS = 16_384
_DIGITS = re.compile(r"(\d+)")


class FrameFolder(Footage):
    """With `fps`, frame number n is at (n - the first number) / fps; without, all are even."""

    def __init__(self, path: Path, fps: float | None = None) -> None:
        self.path, self.fps, self.timed = path, fps or ASSUMED_FPS, fps is not None
        length, self._name, offsets, clear = _list_frames(path, stamp(path))
        if self.timed and not clear:
            raise InputError(f"the names in {path} hold several numbers that change. Keep one.")
        self._times = (offsets if self.timed and len(offsets) else np.arange(length)) / self.fps
        self.duration = float(self._times[-1]) + 1 / self.fps
        first = path / self._name(0)
        self.size = _picture_size(first, stamp(first))

    def close(self) -> None:
        pass

    def require_rate(self) -> None:
        """Raise unless times in this folder mean something."""
        if not self.timed:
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
                pixels = _load(self.path / self._name(index), size or self.size)
                previous, frame = index, Frame(float(self._times[index]), pixels)
            yield frame

    def times_between(self, start: float, end: float) -> list[float]:
        first, last = on_screen(self._times, [start, end])
        return self._times[first : last + 1].tolist()

    def frames_between(self, start: float, end: float, size: Size | None = None) -> Iterator[Frame]:
        return self.frames_at(self.times_between(start, end), size)

    def stamp(self, times: Sequence[float]) -> int:
        """A number that changes with the folder's list, or with any picture shown at `times`."""
        names = map(self._name, {0, *on_screen(self._times, times).tolist()})  # 0 sets the size.
        return hash((stamp(self.path), *(stamp(self.path / name) for name in names)))


def picture_names(folder: Path) -> list[str]:
    """The names of a folder's pictures, in alphabetical order. Hidden files are left out."""
    try:
        names = os.listdir(folder)  # noqa: PTH208 (a Path for each frame is slow)
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    names = sorted(name for name in names if name.lower().endswith(PICTURES) and name[0] != ".")
    if not names:
        raise InputError(f"{folder} has no picture: it holds no {', '.join(PICTURES)} file.")
    return names


def _load(file: Path, size: Size | None) -> np.ndarray:
    try:
        with Image.open(file) as stored:
            if size:
                stored.draft("RGB", (max(size), max(size)))
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be decoded: {error}.") from None
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGB")
    return np.array(image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image)


@lru_cache(maxsize=_REMEMBERED_FOLDERS)
def _picture_size(file: Path, version: int) -> Size:
    return _load(file, None).shape[:2]


class _Listing(NamedTuple):
    """A folder's frames in order.

    Attributes:
        name: Gives the file name at a position.
        offsets: Each frame's number less the first one's; empty if they count up by one.
        clear: Whether just one number in the names changes, which is then the frame number.
    """

    length: int
    name: Callable[[int], str]
    offsets: np.ndarray = np.empty(0)
    clear: bool = True


@lru_cache(maxsize=_REMEMBERED_FOLDERS)
def _list_frames(folder: Path, version: int) -> _Listing:
    names = picture_names(folder)
    if pattern := _counting_pattern(names):
        return _Listing(len(names), pattern)
    named: dict[tuple[int, ...], str] = {}
    for name in names:
        key = tuple(map(int, _DIGITS.findall(name)))
        if not key or named.setdefault(key, name) != name:
            fault = f"has the same number as {named[key]!r}" if key else "has no number"
            raise InputError(f"the frames in {folder} have no clear order: {name!r} {fault}.")
    keys = sorted(named)
    listing = _Listing(len(keys), [named[key] for key in keys].__getitem__)
    changing = [column for column in zip(*keys, strict=False) if len(set(column)) > 1]
    if len(changing) != 1 or len(set(changing[0])) < len(keys):
        return listing._replace(clear=len(keys) == 1)
    return listing._replace(offsets=np.array([number - changing[0][0] for number in changing[0]]))


def _counting_pattern(names: list[str]) -> Callable[[int], str] | None:
    """Names whose last number counts up by one need not be stored, and data sets have millions."""
    if len(parts := _DIGITS.split(names[0])) < 3:
        return None
    before, first, width, after = "".join(parts[:-2]), int(parts[-2]), len(parts[-2]), parts[-1]

    def name(index: int) -> str:
        return before + str(first + index).zfill(width) + after

    return name if names == list(map(name, range(len(names)))) else None
