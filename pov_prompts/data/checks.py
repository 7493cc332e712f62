"""Finding unreadable rows before they stop a run. Also exports the checks for leaks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.progress import say, track
from pov_prompts.data.boxes import check_boxes
from pov_prompts.data.contradictions import shared_frames
from pov_prompts.data.leaks import describe_leaks, find_leaks, footprint
from pov_prompts.data.manifest import TIMES_ADVICE, Manifest, Row, time_like_columns
from pov_prompts.data.table import read_seconds
from pov_prompts.data.video.frame_folder import FrameFolder
from pov_prompts.data.video.opening import open_video
from pov_prompts.data.video.timing import OVERRUN, VideoReader

__all__ = ["Problem", "describe_leaks", "find_leaks", "find_problems", "footprint"]


@dataclass(frozen=True)
class Problem:
    """Why a row cannot be used."""

    row: Row
    cause: str

    def __str__(self) -> str:
        return self.row.locate(self.cause)


def find_problems(manifest: Manifest) -> list[Problem]:
    """The first problem of each row that has one, in row order.

    Each video is opened once and its first frame decoded; damage further in shows when it is read.
    """
    by_video = defaultdict(list)
    for row in manifest.rows:
        by_video[row.video, row.fps].append(row)
    problems: list[Problem] = []
    sparse: dict[str, int] = {}
    for rows in track(by_video.values(), "checking"):
        try:
            with open_video(rows[0].video, rows[0].fps) as video:
                video.inspect()
        except InputError as error:
            problems += [Problem(row, str(error)) for row in rows]
            continue
        problems += _row_problems(rows, video)
        if isinstance(video, FrameFolder) and video.missing:
            sparse[rows[0].name] = video.missing
    faulty = {id(problem.row) for problem in problems}
    problems += [
        Problem(*found) for found in shared_frames(manifest.rows) if id(found[0]) not in faulty
    ]
    if sparse:
        say(f"Frames are missing from {listed(sparse, 3)}: {sum(sparse.values()):,} in all.")
    return sorted(problems, key=lambda problem: problem.row.line)


def _row_problems(rows: list[Row], video: VideoReader) -> Iterator[Problem]:
    box_faults: dict[Path | None, str] = {}
    for path in filter(None, {row.boxes for row in rows}):
        try:
            check_boxes(path, video)
        except InputError as error:
            box_faults[path] = str(error)
    for row in rows:
        try:
            video.span(row.start, row.end)
            _check_uncut(row, video)
        except InputError as error:
            yield Problem(row, str(error))
        else:
            if row.boxes in box_faults:
                yield Problem(row, box_faults[row.boxes])


def _check_uncut(row: Row, video: VideoReader) -> None:
    """Raise if a row has no times, but its other columns seem to mark a part of its video."""
    starts, ends = time_like_columns(row.extra)
    if not (row.is_whole and starts and ends):
        return
    try:
        start, end = (read_seconds(row.extra[names[0]]) for names in (starts, ends))
    except InputError:
        return
    if "frame" in starts[0]:
        start, end = start / video.fps, end / video.fps
    elif not video.timed:
        return
    if start < end <= video.duration + OVERRUN and end - start < video.duration - 2 * OVERRUN:
        raise InputError(
            f"{starts[0]!r} and {ends[0]!r} mark a part of {row.name}, but all of it "
            f"would be used. {TIMES_ADVICE} To use whole videos, remove those two."
        )
