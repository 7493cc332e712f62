"""Reading a folder of numbered pictures as a video."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.extras import naming_extras
from pov_prompts.data.pointers import refuse_pointer
from pov_prompts.data.video.frame_names import REMEMBERED_FOLDERS, list_frames
from pov_prompts.data.video.pixels import fitted, measurements, require_brightness
from pov_prompts.data.video.timing import ROUNDING, Frame, Size, VideoReader, on_screen, stamp

with naming_extras():
    from PIL import Image, ImageOps

ASSUMED_FPS = 30.0
"""The rate for a folder with no `fps`. Such a folder is only read whole, so any rate would do."""

LONGEST_HOLD = 8
"""A gap of this many missing frames is refused. In a shorter one, the frame before is repeated."""

INSPECTED = 64
"""How many pictures of a folder are looked at for their bit depth."""


class FrameFolder(VideoReader):
    """A folder of pictures, timed by the numbers in their names.

    Timestamps are used as they are, and frame numbers are divided by `fps`. With neither, the
    frames are evenly spaced and `timed` is false.
    """

    def __init__(self, path: Path, fps: float | None = None) -> None:
        self.path, self._listing = path, list_frames(path, stamp(path))
        self._name = self._listing.name
        try:
            times = self._listing.times(fps)
        except InputError as error:
            raise InputError(f"the names in {path} {error}.") from None
        self.timed = times is not None
        self._times = np.arange(self._listing.length) / ASSUMED_FPS if times is None else times
        by_clock = self._listing.unit is not None
        self.fps = 1 / float(np.median(np.diff(self._times))) if by_clock else fps or ASSUMED_FPS
        self.duration = float(self._times[-1]) + 1 / self.fps
        first = path / self._name(0)
        self.size = _picture_size(first, stamp(first))

    def close(self) -> None:
        pass

    def inspect(self) -> None:
        _inspect.__wrapped__(self.path, stamp(self.path))

    @property
    def missing(self) -> int:
        """How many frames the names skip."""
        steps = self._steps
        return int((steps[steps >= 2] - 1).round().sum())

    @cached_property
    def _steps(self) -> np.ndarray:
        """How far each frame's number is from the next one's, in usual steps."""
        if self._listing.numbers is None:
            return np.empty(0)
        steps = np.diff(self._listing.numbers)
        return steps / np.median(steps)

    def span(self, start: float | None, end: float | None) -> tuple[float, float]:
        start, end = super().span(start, end)
        steps = self._steps
        for index in np.flatnonzero(steps > LONGEST_HOLD).tolist():
            before, after = self._times[index : index + 2]
            held_until = before + (after - before) / steps[index]
            if held_until + ROUNDING < end and start + ROUNDING < after:
                raise InputError(
                    f"{self.path} lacks {steps[index] - 1:,.0f} frames between "
                    f"{self._name(index)!r} and {self._name(index + 1)!r}. Restore them, or use "
                    "segments that lie before or after."
                )
        return start, end

    def frames_at(self, times: Sequence[float], size: Size | None = None) -> Iterator[Frame]:
        previous, size = None, size or self.size
        for index in on_screen(self._times, times).tolist():
            if index != previous:
                picture = _load(self.path / self._name(index), size)
                pixels = fitted(picture, (picture.height, picture.width), self.size, size)
                previous, frame = index, Frame(float(self._times[index]), pixels)
            yield frame

    def times_between(self, start: float, end: float) -> list[float]:
        first, last = on_screen(self._times, [start, end])
        return self._times[first : last + 1].tolist()

    def frames_between(self, start: float, end: float, size: Size | None = None) -> Iterator[Frame]:
        return self.frames_at(self.times_between(start, end), size)

    def stamp(self, times: Sequence[float]) -> int:
        """A number that changes with the folder's list, or with any picture shown at `times`."""
        # Frame 0 sets the size.
        names = map(self._name, {0, *on_screen(self._times, times).tolist()})
        return hash((stamp(self.path), *(stamp(self.path / name) for name in names)))


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            if image.mode in ("I", "F"):
                raise measurements(file, "floating-point, signed or 32-bit values")
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        refuse_pointer(file)
        raise InputError(f"{file} cannot be decoded: {error}.") from None


def _is_deep(image: Image.Image) -> bool:
    """Whether a picture that is not yet decoded has 16 bits. In colour, its mode does not say."""
    return bool(re.search(r"I;16|;16[BLN]", f"{image.mode} {getattr(image, 'tile', '')}"))


def _deep_values(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I;16"):
        return np.asarray(image)
    return np.asarray(image.convert("RGB")).astype(np.uint16) * 256 + 255  # Pillow keeps 8 bits.


@lru_cache(maxsize=REMEMBERED_FOLDERS)
def _inspect(folder: Path, version: int) -> bool:
    """Raise if a sample of the pictures holds measurements. Tell whether any has 16 bits."""
    listing, deep = list_frames(folder, version), []

    def deep_pictures() -> Iterator[np.ndarray]:
        for index in np.unique(np.linspace(0, listing.length - 1, INSPECTED).round()).tolist():
            if not (name := listing.name(int(index))).lower().endswith((".png", ".tif", ".tiff")):
                continue
            with _opened(folder / name) as image:
                if _is_deep(image):
                    deep.append(name)
                    yield _deep_values(image)[::2, ::2]

    require_brightness(folder, deep_pictures())
    return bool(deep)


def _load(file: Path, size: Size | None) -> Image.Image:
    """A picture as upright RGB. A JPEG comes smaller if it will be shrunk to `size` anyway."""
    with _opened(file) as stored:
        if size:
            stored.draft("RGB", (max(size), max(size)))
        if _is_deep(stored) and not _inspect(file.parent, stamp(file.parent)):
            require_brightness(file, [_deep_values(stored)])
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


@lru_cache(maxsize=REMEMBERED_FOLDERS)
def _picture_size(file: Path, version: int) -> Size:
    picture = _load(file, None)
    return picture.height, picture.width
