"""Running a hand and object detector on a manifest's videos, to make their box files."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.identity import file_stamps, job_hash
from pov_prompts._utils.progress import say, track
from pov_prompts.data.boxes import ROLES, Boxes, read_boxes, write_boxes
from pov_prompts.data.hands import choose_roles
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.data.video.opening import open_row
from pov_prompts.data.video.timing import ROUNDING
from pov_prompts.runs.detector import Detector
from pov_prompts.runs.rows import readable_rows
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.streams import read_ahead


@dataclass(frozen=True)
class Search:
    """The frames to search in one video.

    Attributes:
        row: The video's first row.
        frames: `[N]` frame numbers in the box file, which count at `rate`.
        times: `[N]` seconds, at which each of them is looked at.
        nouns: For each of them, the objects to ask for by name.
        file: The box file to write. `repr` leaves it and the row out.
    """

    row: Row = field(repr=False)
    rate: float
    frames: list[int]
    times: list[float]
    nouns: list[list[str]]
    facing: bool
    file: Path = field(default=Path(), repr=False)


def detect(
    manifest: Manifest,
    folder: Path,
    *,
    model: str,
    rate: float,
    min_score: float,
    objects: Collection[str] = (),
    facing: Collection[str] = (),
    device: str = "auto",
) -> tuple[list[Row], list[Search]]:
    """Write a box file for each video in `folder`. Return the rows with them, and the searches.

    A file's name is a hash of all that it depends on, so one that exists is up to date, and kept.

    Args:
        rate: Frames to search in each second of the rows' segments.
        objects: Things to ask for by name, besides each row's noun.
        facing: The views that look at the actor from the front.
    """
    if not (0 < rate < math.inf and 0 < min_score < 1):
        raise InputError(
            f"The rate ({rate:g}) must be above 0, and the least score ({min_score:g}) between "
            "0 and 1."
        )
    manifest.select(facing)
    runtime = Runtime("float32", device=device)
    by_video = defaultdict(list)
    for row in readable_rows(Manifest(manifest.path, _with_boxes(manifest.rows, {}))):
        by_video[row.video, row.fps].append(row)
    plans = [_plan(rows, rate, objects, facing) for rows in by_video.values()]

    detector = Detector(model, runtime)
    weights = file_stamps(Path(model)) if Path(model).is_dir() else (model, detector.version)
    searches = [_placed(plan, folder.resolve(), (weights, min_score)) for plan in plans]
    waiting = [search for search in searches if not search.file.exists()]
    if done := len(searches) - len(waiting):
        say(f"{done:,} of {len(searches):,} videos were done before.")
    work = (step for search in waiting for step in _carry_out(search, detector, min_score))
    for _ in track(work, "detecting", sum(len(search.frames) for search in waiting)):
        pass
    files = {(search.row.video, search.row.fps): search.file for search in searches}
    return _with_boxes(manifest.rows, files), searches


def found_shares(searches: Sequence[Search]) -> dict[str, float]:
    """For each role, the share of searched frames in which it has a box."""
    found = np.concatenate([np.isfinite(read_boxes(s.file).corners[..., 0]) for s in searches])
    return dict(zip(ROLES, found.mean(0).tolist(), strict=True))


def _with_boxes(rows: Sequence[Row], files: dict[tuple[Path, float | None], Path]) -> list[Row]:
    return [replace(row, boxes=files.get((row.video, row.fps))) for row in rows]


def _plan(
    rows: list[Row], rate: float, objects: Collection[str], facing: Collection[str]
) -> Search:
    """Choose the frames to search: one in each 1 / `rate` seconds that the rows' segments overlap.

    It is taken from the middle of the overlap, so that it lies inside a segment.
    """
    with open_row(rows[0]) as video:
        video.require_rate()
    rate = min(rate, video.fps)
    times: dict[int, float] = {}
    nouns: dict[int, set[str]] = defaultdict(lambda: set(objects))
    for row in rows:
        start, end = video.span(row.start, row.end)
        first = math.floor((start + ROUNDING) * rate)
        for frame in range(first, max(first + 1, math.ceil((end - ROUNDING) * rate))):
            times.setdefault(frame, (max(start, frame / rate) + min(end, (frame + 1) / rate)) / 2)
            nouns[frame].update([row.noun] if row.noun else [])
    frames = sorted(times)
    names = [sorted(nouns[frame]) for frame in frames]
    return Search(rows[0], rate, frames, [times[f] for f in frames], names, rows[0].view in facing)


def _placed(search: Search, folder: Path, settings: object) -> Search:
    row = search.row
    digest = job_hash(settings, file_stamps(row.video), row.fps, search)
    return replace(search, file=folder / f"{row.video.stem[:48]}-{digest}.json")


def _carry_out(search: Search, detector: Detector, min_score: float) -> Iterator[None]:
    """Search one video and write its box file, yielding after each frame."""
    row, corners = search.row, []
    with (
        open_row(row) as video,
        closing(read_ahead(video.frames_at(search.times, detector.size))) as pictures,
    ):
        for picture, nouns in zip(pictures, search.nouns, strict=True):
            found = detector(picture.pixels, nouns)
            corners.append(choose_roles(found, min_score, facing=search.facing))
            yield
    boxes = Boxes(search.rate, np.array(search.frames), np.array(corners), video.size)
    write_boxes(search.file, boxes)
