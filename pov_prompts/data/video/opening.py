"""Opening a video, whichever way it is stored."""

import os
import random
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import PathLike
from pov_prompts.data.manifest import Row
from pov_prompts.data.pointers import refuse_pointer
from pov_prompts.data.video.file import VideoFile
from pov_prompts.data.video.frame_folder import FrameFolder
from pov_prompts.data.video.timing import VideoReader, stamp


def open_video(path: PathLike, fps: float | None = None) -> VideoReader:
    """Open a video file or a folder of frames, for a `with` block. `fps` is for untimed footage."""
    path = Path(path)
    stamp(path)
    if path.is_dir():
        return FrameFolder(path, fps)
    if not path.stat().st_size:
        raise InputError(f"{path} is empty (0 bytes).")
    refuse_pointer(path)
    return VideoFile(path, fps)


@contextmanager
def open_row(row: Row) -> Iterator[VideoReader]:
    """Open a manifest row's video. An error inside the block names the row."""
    try:
        with open_video(row.video, row.fps) as video:
            yield video
    except InputError as error:
        raise InputError(row.locate(error)) from None


def median_seconds(rows: Sequence[Row], sample: int = 200) -> float | None:
    """The median length of a `sample` of the rows. None if that of most of them is unknown."""
    chosen = random.Random(0).sample(rows, min(sample, len(rows)))
    lengths = []
    for row in chosen:
        if row.end is not None:
            lengths.append(row.end - (row.start or 0))
            continue
        with suppress(InputError), open_video(row.video, row.fps) as video:
            if video.timed:
                start, end = video.span(row.start, None)
                lengths.append(end - start)
    return statistics.median(lengths) if 2 * len(lengths) > len(chosen) else None


class LastVideo:
    """Keeps the last video file open, to decode its next segment from where this one ended.

    An open video is used by one thread at a time, and never by another process.
    """

    def __init__(self) -> None:
        self._idle: list[tuple[object, VideoReader]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return LastVideo, ()

    def __del__(self) -> None:
        for _, video in self._idle:
            video.close()

    @contextmanager
    def open(self, path: Path, fps: float | None) -> Iterator[VideoReader]:
        key = (os.getpid(), path, fps, stamp(path))
        try:
            last, video = self._idle.pop()
        except IndexError:
            last, video = key, open_video(path, fps)
        if last != key:
            video.close()
            video = open_video(path, fps)
        try:
            yield video
        except BaseException:
            video.close()
            raise
        if isinstance(video, VideoFile):
            self._idle.append((key, video))
