"""What video files and frame folders share: time is seconds from the first frame."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from pov_prompts._utils.errors import InputError

Size = tuple[int, int]
"""Height and width."""

ROUNDING = 6e-4
"""Seconds by which a timestamp may be late. Matroska and WebM round theirs to milliseconds."""

OVERRUN = 0.5
"""Seconds by which a segment may outlast its video, as labels often do."""

MAX_SIDE = 16_384

VIDEOS = (
    ".3gp", ".asf", ".avi", ".flv", ".gif", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg",
    ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm",
    ".wmv", ".y4m",
)  # fmt: skip
"""How video files' names end. A manifest may name any file that FFmpeg reads."""


class Frame(NamedTuple):
    """A timestamp and upright uint8 RGB pixels `[H, W, 3]`."""

    time: float
    pixels: np.ndarray


class VideoReader(ABC):
    """An open video.

    Attributes:
        size: Height and width of the upright picture.
        duration: Seconds from the first frame until the last leaves the screen.
        fps: The average frame rate.
        timed: Whether its times are real. If not, its frames are only in order.
    """

    path: Path
    size: Size
    duration: float
    fps: float
    timed: bool = True

    @abstractmethod
    def frames_at(self, times: Sequence[float], size: Size | None = None) -> Iterator[Frame]:
        """The frame on screen at each of the ascending `times`, scaled to `size`."""

    @abstractmethod
    def frames_between(self, start: float, end: float, size: Size | None = None) -> Iterator[Frame]:
        """Every frame from the one on screen at `start` to the one on screen at `end`."""

    @abstractmethod
    def close(self) -> None:
        """Release the file."""

    @abstractmethod
    def inspect(self) -> None:
        """Look for faults that would take too long to look for at every opening."""

    def require_rate(self) -> None:
        """Raise unless times in this video mean something."""
        if not self.timed:
            kind = "is a folder of frames" if self.path.is_dir() else "has no timestamps"
            raise InputError(
                f"{self.path} {kind}, so times and boxes need its frame rate. "
                "Give it in the manifest's 'fps' column."
            )

    def read(self, times: Sequence[float], size: Size | None = None) -> np.ndarray:
        """The frames on screen at `times`, in any order, as uint8 `[T, H, W, 3]`."""
        ascending, order = np.unique(times, return_inverse=True)
        return np.stack([frame.pixels for frame in self.frames_at(ascending.tolist(), size)])[order]

    def span(self, start: float | None, end: float | None) -> tuple[float, float]:
        """A segment's start and end, checked against the video's length."""
        if start or end is not None:
            self.require_rate()
        start, end = start or 0.0, self.duration if end is None else end
        if not 0 <= start < min(end, self.duration) or end > self.duration + OVERRUN:
            raise InputError(
                f"the segment from {start:g} s to {end:g} s is outside {self.path}, which lasts "
                f"{self.duration:g} s. Times are seconds from the first frame."
            )
        return start, min(end, self.duration)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def sample_times(start: float, end: float, positions: np.ndarray) -> np.ndarray:
    """A time in each of T equal parts of a segment. `positions: [T]` run from 0 to 1 in a part."""
    count = len(positions)
    times = start + (np.arange(count) + positions) * ((end - start) / count)
    return np.minimum(times, max(start, end - 2 * ROUNDING))


def on_screen(timestamps: np.ndarray, times: Sequence[float] | np.ndarray) -> np.ndarray:
    """For each time, the index of the latest of the ascending `timestamps` that has come."""
    return np.maximum(np.searchsorted(timestamps, np.add(times, ROUNDING), side="right") - 1, 0)


def stamp(path: Path) -> int:
    """A number that changes when a file is edited or replaced, or a folder's list changes.

    For the contents of a folder's pictures, use `FrameFolder.stamp`.
    """
    try:
        status = path.stat()
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
