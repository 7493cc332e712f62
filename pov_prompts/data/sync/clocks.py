"""Synchronising videos."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import PathLike
from pov_prompts._utils.progress import track
from pov_prompts.data.manifest import Row
from pov_prompts.data.sync.matching import Match, match
from pov_prompts.data.sync.motion import THUMBNAIL, Motion
from pov_prompts.data.sync.sound import sound_end, sound_traces
from pov_prompts.data.video.opening import open_row

CUES = ("sound", "motion")

_AGREEMENT = 0.1
"""Two estimates of an offset agree if they are within this many seconds."""

_UNEVEN = 0.25
"""If a file's sound and picture end so many seconds apart, it may state a wrong frame rate."""


@dataclass(frozen=True)
class Clock:
    """Where a video lies on a shared clock, which is the first video's.

    Attributes:
        offset: The shared time at which the video starts.
        drift: The seconds that the shared clock gains for each second of the video.
        cue: What it was found from, `"sound"` or `"motion"`; None if it was given.
    """

    offset: float = 0.0
    drift: float = 0.0
    cue: str | None = None

    def shared(self, own: Any) -> Any:
        """Turn the video's own seconds, a number or an array, into shared ones."""
        return self.offset + (1 + self.drift) * own

    def own(self, shared: Any) -> Any:
        """The reverse of `shared`."""
        return (shared - self.offset) / (1 + self.drift)


class Recording:
    """A video or a row's part of one. Its sound and pictures are each read once, when needed."""

    def __init__(self, source: PathLike | Row, fps: float | None = None) -> None:
        self.row = source if isinstance(source, Row) else Row(Path(source), fps=fps)
        with open_row(self.row) as video:
            if not video.timed:
                where = "in the 'fps' column" if self.row.source else "with --fps"
                raise InputError(f"{video.path} has no timestamps. Give its frame rate {where}.")
            self.start, self.end = video.span(self.row.start, self.row.end)
            self._duration = video.duration

    @cached_property
    def motion(self) -> Motion:
        with open_row(self.row) as video:
            frames = video.frames_between(self.start, self.end, THUMBNAIL)
            count = round((self.end - self.start) * video.fps)
            return Motion(track(frames, self.row.video.name, count))

    @cached_property
    def _sound_traces(self) -> list[np.ndarray]:
        path = self.row.video
        return [] if path.is_dir() else sound_traces(path, self.start, self.end)

    @cached_property
    def _motion_trace(self) -> np.ndarray:
        return self.motion.trace(self.start)

    def _match(self, other: Recording, cue: str) -> Match | None:
        if cue == "motion":
            found = match(self._motion_trace, other._motion_trace)
            return found if found.sure else None
        pairs = product(self._sound_traces, self._sound_traces and other._sound_traces)
        if not (sure := [found for pair in pairs if (found := match(*pair)).sure]):
            return None
        best = max(sure, key=lambda found: found.score)
        uneven = (abs(sound_end(one.row.video) - one._duration) > _UNEVEN for one in (self, other))
        if any(uneven) and (seen := self._match(other, "motion")):
            sure.append(seen)
        # Distrust the sound if its tracks give different offsets, or disagree with the motion.
        # Music that was added later would do that.
        ends = [
            found.offset + found.drift * np.array([0, other.end - other.start]) for found in sure
        ]
        return best if np.ptp(ends, axis=0).max() <= _AGREEMENT else None

    def place(self, other: Recording, clock: Clock, cue: str) -> Clock | None:
        """The other recording's clock, given this one's, if `cue` leaves no doubt."""
        if not (found := self._match(other, cue)):
            return None
        offset = clock.shared(self.start + found.offset - (1 + found.drift) * other.start)
        return Clock(float(offset), float((1 + clock.drift) * (1 + found.drift) - 1), cue)


def synchronise(
    videos: Sequence[PathLike | Recording], *, fps: float | None = None
) -> list[Clock | None]:
    """Each video's offset and drift relative to the first, or None where they cannot be found.

    Sound is tried first, and pictures are decoded only where it fails. A video that shares no time
    with the first is placed through the others. `fps` is for folders of frames.
    """
    recordings = [v if isinstance(v, Recording) else Recording(v, fps) for v in videos]
    clocks, tried = {0: Clock()}, set()
    while untried := [
        pair
        for pair in product(CUES, clocks, range(len(recordings)))
        if pair[2] not in clocks and pair not in tried
    ]:
        tried.add(untried[0])
        cue, known, new = untried[0]
        if clock := recordings[known].place(recordings[new], clocks[known], cue):
            clocks[new] = clock
    return [clocks.get(index) for index in range(len(recordings))]


def cannot_tell(videos: Sequence[PathLike], clocks: Sequence[Clock | None]) -> str:
    """The message for videos that `synchronise` could not place."""
    lost = [str(video) for video, clock in zip(videos, clocks, strict=True) if clock is None]
    return (
        f"cannot tell when {' or '.join(lost)} starts: neither sound nor motion matches that of "
        f"{videos[0]} at just one offset. The videos may be unrelated, still or repetitive, share "
        "too little time, or have been paused or edited."
    )
