"""Finding unreadable rows before they stop a run. The checks for leaks can be had here too."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.progress import track
from pov_prompts.data.boxes import check_boxes
from pov_prompts.data.leaks import describe_leaks, find_leaks, footprint
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.data.video.opening import open_video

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
    problems = [p for rows in track(by_video.values(), "checking") for p in _video_problems(rows)]
    return sorted(problems, key=lambda problem: problem.row.line)


def _video_problems(rows: list[Row]) -> Iterator[Problem]:
    try:
        video = open_video(rows[0].video, rows[0].fps)
    except InputError as error:
        yield from (Problem(row, str(error)) for row in rows)
        return
    video.close()
    box_faults: dict[Path | None, str] = {}
    for path in filter(None, {row.boxes for row in rows}):
        try:
            check_boxes(path, video)
        except InputError as error:
            box_faults[path] = str(error)
    for row in rows:
        try:
            video.span(row.start, row.end)
        except InputError as error:
            yield Problem(row, str(error))
        else:
            if row.boxes in box_faults:
                yield Problem(row, box_faults[row.boxes])
