"""Matching a file of labels to its clips, even if a spreadsheet has rewritten its numbers."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.data.sync.takes import recording_name

COLUMN = "suggested_clip"
"""The column in which `suggest` repeats a clip's file name and times as text.

Spreadsheets round numbers and drop leading zeros, but leave this text alone.
"""

ROUNDING = 0.5
"""The seconds by which a time may be off in a file without that column."""

_CLIP = re.compile(r"(.+) \[(\d+)-(\d*) ms\]")


def with_clip_column(row: Row) -> Row:
    """The row, with `COLUMN` filled in."""
    start, end = round(1000 * (row.start or 0)), "" if row.end is None else round(1000 * row.end)
    return replace(row, extra={**row.extra, COLUMN: f"{row.video.name} [{start}-{end} ms]"})


def matched(manifest: Manifest, answers: Manifest) -> Iterator[tuple[int | None, Row]]:
    """Each labelled clip of `answers`, and its index in `manifest`, or None if it is a new clip.

    For a clip that is in `manifest`, only the label is taken from `answers`. A spreadsheet may have
    changed its other cells, such as an event `007` to `7`.
    """
    real, by_video, views = cache(Path.resolve), defaultdict(list), manifest.views
    for index, row in enumerate(manifest.rows):
        by_video[real(row.video)].append(index)
    seen: dict[tuple[Path, float, float], Row] = {}
    for answer in (_restored(row) for row in answers.rows if row.label):
        indices = by_video[real(answer.video)]
        rows = [manifest.rows[index] for index in indices]
        place = _same_clip(answer, rows)
        clip = _new_clip(answer, rows, manifest.path) if place is None else rows[place]
        if clip.view not in views and clip.view.isdecimal():  # Probably `01`, without its zero.
            raise InputError(answer.locate(f"{manifest.path} has no view {clip.view!r}."))
        earlier = seen.setdefault((real(clip.video), *_span(clip)), answer)
        if earlier.label != answer.label:
            labels = listed([earlier.label, answer.label])
            raise InputError(answer.locate(f"row {earlier.line} is the same clip: {labels}."))
        if earlier is answer:
            clip = replace(clip, label=answer.label, verb=answer.verb, noun=answer.noun)
            clip = replace(clip, line=answer.line, source=answer.source)
            yield None if place is None else indices[place], clip


def _restored(row: Row) -> Row:
    """The row with the file name and times that `suggest` wrote."""
    if not (clip := _CLIP.fullmatch(row.extra.get(COLUMN, ""))):
        return row
    name, start, end = clip.groups()
    # A spreadsheet may have dropped zeros from a numeric file name, so restore it. Any other
    # mismatch means that the user edited the cell or sorted only some columns.
    if name.replace(".", "", 1).isdecimal():
        row = replace(row, video=row.video.with_name(name))
    elif name != row.video.name:
        raise InputError(
            row.locate(
                f"the video is {row.video.name}, but {COLUMN!r} says {name}. Sort whole rows."
            )
        )
    return replace(row, start=int(start) / 1000, end=int(end) / 1000 if end else None)


def _span(row: Row) -> tuple[float, float]:
    return row.start or 0.0, math.inf if row.end is None else row.end


def _same_clip(answer: Row, rows: Sequence[Row]) -> int | None:
    """Which of one video's rows has the answer's times, exactly or before rounding."""

    def within(slack: float) -> list[int]:
        return [
            place
            for place, row in enumerate(rows)
            if all(
                a == b or abs(a - b) <= slack
                for a, b in zip(_span(row), _span(answer), strict=True)
            )
        ]

    if exact := within(0.001):
        return min(exact, key=lambda place: rows[place].view != answer.view)
    if len(near := within(0 if COLUMN in answer.extra else ROUNDING)) > 1:
        lines = listed(rows[place].line for place in near)
        raise InputError(
            answer.locate(f"its times fit rows {lines} of {rows[0].source}. Give them unrounded.")
        )
    return near[0] if near else None


def _new_clip(answer: Row, rows: Sequence[Row], manifest: Path) -> Row:
    """The row for an answer that matches no clip: a window inside a longer row, or new footage."""
    start, end = _span(answer)
    overlapping = [row for row in rows if _span(row)[0] < end and start < _span(row)[1]]
    for row in overlapping:
        if _span(row)[0] - ROUNDING <= start and end <= _span(row)[1] + ROUNDING:
            name = recording_name(row)
            return replace(row, start=start, end=answer.end, event=None, recording=name)
    if overlapping:
        raise InputError(
            answer.locate(f"its times in {answer.name} match none of the clips in {manifest}.")
        )
    return answer
