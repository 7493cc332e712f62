"""Cutting uncut footage into windows as long as a run's training clips."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import PathLike
from pov_prompts._utils.progress import say
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.data.sync.pairs import check_pairs
from pov_prompts.data.sync.takes import recording_name, take_of_videos, takes_of_rows, unplaced
from pov_prompts.data.sync.windows import active_windows
from pov_prompts.data.video.opening import open_video
from pov_prompts.data.video.timing import OVERRUN
from pov_prompts.runs.run import Run

__all__ = ["check_pairs", "windows_of_long_rows", "windows_of_recordings"]

LONG = 4
"""A row is long if it lasts this many times as long as the run's training clips."""

ASSUMED_WINDOW, ASSUMED_LONG = 3.0, 30.0
"""In seconds, for a run that does not record the length of its training clips."""

SHORTEST_WINDOW = 0.1

VIDEO_LIST = Path("the list of videos")
"""The path of a manifest that was made from videos given by name."""


def window_seconds(run: Run, window: float | None = None) -> float:
    """The length of a window: `window`, or else that of the run's training clips."""
    if window is not None and not SHORTEST_WINDOW <= window < math.inf:
        raise InputError(f"A window must last {SHORTEST_WINDOW} seconds or more, not {window}.")
    if not (window := window or run.preprocessing.seconds):
        say(
            "This run does not record how long its training clips were, so windows last "
            f"{ASSUMED_WINDOW:g} s. Set that with --window."
        )
    return max(window or ASSUMED_WINDOW, SHORTEST_WINDOW)


def long_spans(
    run: Run, rows: Sequence[Row], window: float | None = None
) -> dict[int, tuple[float, float]]:
    """The start and end of each row that is too long for one clip, by its index.

    With `window`, that is any row which is longer. Unreadable rows are left for others to report.
    """
    usual = run.preprocessing.seconds
    # A model with a fixed frame rate sees only one clip's length of a row, so anything longer is
    # long.
    stretch = 1 if run.preprocessing.rate else LONG
    longest = window_seconds(run, window) if window is not None else usual and stretch * usual
    longest = longest or ASSUMED_LONG

    @cache
    def duration(path: Path, fps: float | None) -> float:
        try:
            with open_video(path, fps) as video:
                return video.duration if video.timed else 0.0
        except InputError:
            return 0.0

    spans = {}
    for index, row in enumerate(rows):
        start = row.start or 0.0
        if row.end is None or row.end - start > longest:
            whole = duration(row.video, row.fps)
            end = whole if row.end is None else row.end
            # A window's own times are rounded to milliseconds, which must not make it long.
            if end <= whole + OVERRUN and min(end, whole) - start > longest + 0.002:
                spans[index] = start, min(end, whole)
    return spans


def windows_of_recordings(
    run: Run,
    videos: Mapping[str, PathLike],
    *,
    window: float | None = None,
    offsets: Sequence[float] | None = None,
    fps: float | None = None,
) -> Manifest:
    """A manifest to adapt from, made of uncut videos that were filmed at one time.

    The videos are synchronised and cut into windows, and idle windows are left out. Rows of one
    moment share an event.

    Args:
        videos: Each camera's name and its video.
        window: Seconds; by default the length of the run's training clips.
        offsets: When each video starts on a shared clock, if that is known.
        fps: The frame rate of folders of frames.
    """
    window = window_seconds(run, window)
    take = take_of_videos(videos, offsets, fps)
    rows = active_windows(take, window, take[0].row.recording)
    for camera in take:
        if not any(row.view == camera.row.view for row in rows):
            raise InputError(
                f"{camera.row.video} has no motion that fills a window of {window:g} s."
            )
    say(f"Cut {len({row.event for row in rows}):,} windows of {window:.3g} s that show motion.")
    return Manifest(VIDEO_LIST, rows)


def windows_of_long_rows(run: Run, manifest: Manifest, *, window: float | None = None) -> Manifest:
    """Cut rows that are far longer than the training clips into windows, leaving out idle ones.

    Windows keep their row's label, and have its take as their `recording`. The rows of an event
    are synchronised and cut together. Those that cannot be, and give no `start`, are left unpaired.
    """
    if not (spans := long_spans(run, manifest.rows, window)):
        return manifest
    window, groups, rows = window_seconds(run, window), defaultdict(list), []
    for index, row in enumerate(manifest.rows):
        groups[row.moment or index].append(index)
    unpaired = []
    for indices in groups.values():
        group = [manifest.rows[index] for index in indices]
        if spans.keys().isdisjoint(indices):
            rows += group
            continue
        name, event = recording_name(group[0]), group[0].event
        take, *apart = takes_of_rows([replace(row, recording=name) for row in group])
        rows += active_windows(take, window, event)
        for number, other in enumerate(apart, 2):
            rows += active_windows(other, window, f"{event}#{number}")
            unpaired.append(unplaced(other[0].row, group[0]))
    say(f"{len(spans):,} long rows of {manifest.path} were cut into windows of {window:.3g} s.")
    if unpaired:
        say(f"{len(unpaired):,} of them are left unpaired. The first: {unpaired[0]}")
    return Manifest(manifest.path, _each_clip_once(rows))


def _each_clip_once(rows: Sequence[Row]) -> list[Row]:
    """Merge duplicate windows, where one was labelled by the user and one cut from a long row."""
    first: dict[object, int] = {}
    kept: list[Row] = []
    for row in rows:
        place = first.setdefault((row.video, row.view, row.start, row.end), len(kept))
        if place == len(kept) or bool(row.label) == bool(kept[place].label):
            kept.append(row)
        else:
            window, answer = (kept[place], row) if row.label else (row, kept[place])
            kept[place] = replace(answer, event=window.event or answer.event)
    return kept
