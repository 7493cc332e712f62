"""A take: what several cameras filmed at one time, on one clock."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import PathLike
from pov_prompts._utils.progress import say
from pov_prompts.data.leaks import content_hash
from pov_prompts.data.manifest import Names, Row
from pov_prompts.data.sync.clocks import Clock, Recording, cannot_tell, synchronise

NOTICEABLE = 0.5
"""Cameras that are out of step by fewer seconds than this are not reported."""


@dataclass(frozen=True)
class SyncedVideo:
    """One camera's video with its clock. `start` and `end` are on the take's clock."""

    recording: Recording
    clock: Clock

    @property
    def row(self) -> Row:
        return self.recording.row

    @property
    def start(self) -> float:
        return self.clock.shared(self.recording.start)

    @property
    def end(self) -> float:
        return self.clock.shared(self.recording.end)


def recording_name(row: Row) -> str:
    """The row's `recording`, or else a name for the take that it shows."""
    part = f"@{row.start:.3f}" if row.start else ""
    return row.recording or f"{row.video.stem}-{(content_hash(row.video) or '')[:8]}{part}"


def take_of_videos(
    videos: Mapping[str, PathLike], offsets: Sequence[float] | None = None, fps: float | None = None
) -> list[SyncedVideo]:
    """Synchronise whole videos, keyed by camera, unless `offsets` says when each starts."""
    paths, names = [Path(video) for video in videos.values()], Names("camera")
    if not paths:
        raise InputError("Give at least one video.")
    if offsets is not None and (len(offsets) != len(paths) or not all(map(math.isfinite, offsets))):
        raise InputError(f"Give one offset, in seconds, for each of the {len(paths)} videos.")
    name = recording_name(Row(paths[0]))
    recordings = [
        Recording(Row(path, names[view] or "", recording=name, fps=fps))
        for view, path in zip(videos, paths, strict=True)
    ]
    if offsets is not None:
        clocks = [Clock(offset - offsets[0]) for offset in offsets]
        return list(map(SyncedVideo, recordings, clocks, strict=False))
    found = synchronise(recordings)
    if None in found:
        raise InputError(f"{cannot_tell(paths, found)} If you know the offsets, give --offsets.")
    take = list(map(SyncedVideo, recordings, filter(None, found), strict=False))
    for camera in take[1:]:
        offset, cue = camera.clock.offset, camera.clock.cue
        say(f"{camera.row.view} starts at {offset:+.2f} s on {take[0].row.view}'s clock, by {cue}.")
    return take


def take_of_rows(rows: Sequence[Row]) -> list[SyncedVideo]:
    """Synchronise the rows of one event, or raise."""
    take, *apart = takes_of_rows(rows)
    if apart:
        raise InputError(unplaced(apart[0][0].row, rows[0]))
    return take


def takes_of_rows(rows: Sequence[Row]) -> list[list[SyncedVideo]]:
    """Synchronise the rows of one event, in as few groups as can each be put on one clock.

    If sound and motion give no offset, rows that have a `start` are assumed to show the same moment
    at their starts.
    """
    waiting, takes = [Recording(row) for row in rows], []
    while waiting:
        found = list(zip(waiting, synchronise(waiting), strict=True))
        stated = [
            SyncedVideo(one, clock) for one, clock in found if clock and one.row.start is not None
        ]
        take, waiting = [], []
        for recording, clock in found:
            if clock:
                take.append(SyncedVideo(recording, clock))
            elif stated and recording.row.start is not None:
                take.append(SyncedVideo(recording, Clock(stated[0].start - recording.start)))
            else:
                waiting.append(recording)
        for camera in take:
            if camera.clock.cue and abs(late := camera.start - take[0].start) > NOTICEABLE:
                news = f"by {camera.clock.cue}, it starts {late:+.2f} s from {take[0].row.name}"
                say(camera.row.locate(f"{camera.row.name} is shifted to fit its event: {news}."))
        takes.append(take)
    return takes


def unplaced(row: Row, first: Row) -> str:
    """Why a row cannot be put on the clock of its event's first row, and what to do."""
    return row.locate(
        f"neither sound nor motion tells when {row.name} starts beside {first.name}. If you know, "
        "give each row of the event a 'start': 0 for files that start together."
    )
