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
"""Seconds by which cameras may be out of step before the user hears of it."""


@dataclass(frozen=True)
class Camera:
    """One recording of a take. `start` and `end` are on the take's clock."""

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


def take_of_videos(
    videos: Mapping[str, PathLike], offsets: Sequence[float] | None = None, fps: float | None = None
) -> list[Camera]:
    """Synchronise whole videos, keyed by camera, unless `offsets` says when each starts."""
    paths, names = [Path(video) for video in videos.values()], Names("camera")
    if not paths:
        raise InputError("Give at least one video.")
    if offsets is not None and (len(offsets) != len(paths) or not all(map(math.isfinite, offsets))):
        raise InputError(f"Give one offset, in seconds, for each of the {len(paths)} videos.")
    name = f"{paths[0].stem}-{(content_hash(paths[0]) or '')[:8]}"
    recordings = [
        Recording(Row(path, names[view] or "", recording=name, fps=fps))
        for view, path in zip(videos, paths, strict=True)
    ]
    if offsets is not None:
        clocks = [Clock(offset - offsets[0]) for offset in offsets]
        return list(map(Camera, recordings, clocks))
    found = synchronise(recordings)
    if None in found:
        raise InputError(f"{cannot_tell(paths, found)} If you know the offsets, give --offsets.")
    take = list(map(Camera, recordings, filter(None, found)))
    for camera in take[1:]:
        offset, cue = camera.clock.offset, camera.clock.cue
        say(f"{camera.row.view} starts at {offset:+.2f} s on {take[0].row.view}'s clock, by {cue}.")
    return take


def take_of_rows(rows: Sequence[Row]) -> list[Camera]:
    """Synchronise the rows of one event. They start together, unless the footage says otherwise."""
    recordings, take = [Recording(row) for row in rows], []
    for recording, found in zip(recordings, synchronise(recordings), strict=True):
        stated = Clock(recordings[0].start - recording.start)
        camera = Camera(recording, found if found and found.cue else stated)
        if abs(late := camera.start - recordings[0].start) > NOTICEABLE:
            news = f"by {camera.clock.cue}, it starts {late:+.2f} s from {rows[0].name}"
            say(camera.row.locate(f"{camera.row.name} is shifted to fit its event: {news}."))
        take.append(camera)
    return take
