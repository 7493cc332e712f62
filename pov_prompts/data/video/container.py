"""Opening a video file, and finding where its picture ends without decoding it."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.extras import naming_extras
from pov_prompts.data.video.releases import ANY_TAGS
from pov_prompts.data.video.timing import stamp

with naming_extras():
    import av

LONGEST_DROPOUT = 10.0
"""Seconds. As in FFmpeg, a longer gap in a format that allows joins is taken for a join."""

REMEMBERED_FILES = 16_384


def open_container(path: Path) -> av.container.InputContainer:
    """Open a file by its absolute path, so that FFmpeg cannot mistake its name for a protocol."""
    return av.open(str(path.absolute()), "r", **ANY_TAGS)


def picture_streams(container: av.container.InputContainer) -> list[av.VideoStream]:
    """The video streams that are not cover art."""
    cover = av.stream.Disposition.attached_pic
    return [stream for stream in container.streams.video if not stream.disposition & cover]


def stated_end(container: av.container.InputContainer, origin: int) -> float | None:
    """When the last frame leaves the screen, if the header says so exactly.

    Times here are ticks of the first picture stream, and `origin` is that of its first frame.
    """
    stream, kind = picture_streams(container)[0], container.format
    if not stream.duration or kind.name.startswith("mpeg") or _allows_joins(container):
        return None
    return (origin if kind.name == "avi" else stream.start_time or 0) + stream.duration


def _allows_joins(container: av.container.InputContainer) -> bool:
    """Whether this is a format like MPEG-TS, whose clock may start again at any point."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


def find_end(path: Path, container: av.container.InputContainer, origin: int, step: float) -> float:
    """Like `stated_end`, but found by reading packets, which usually last `step` ticks each.

    This changes the container's read position. Raises for recordings that were joined end to end.
    """
    if _allows_joins(container):
        return _scan(path, stamp(path), step) or origin + step
    stream = picture_streams(container)[0]
    start = stream.start_time or 0
    second = 1 / (stream.time_base or 1)
    near_end = start + int(stream.duration - second) if stream.duration else 2**40
    for position in (max(near_end, origin), origin):
        container.seek(position, stream=stream)
        if (end := _end_of(path, container.demux(stream), step, math.inf)) is not None:
            return end
    return origin + step


@lru_cache(maxsize=REMEMBERED_FILES)
def _scan(path: Path, version: int, step: float) -> float | None:
    """Read every packet, once for each `version` of a file, since a join may lie anywhere."""

    def packets(container: av.container.InputContainer) -> Iterator[av.Packet]:
        streams, reached = picture_streams(container), 0
        starts: dict[int, int] = {}  # Each stream's first byte.
        for packet in container.demux(*streams):
            if packet.pos is not None:
                starts.setdefault(packet.stream_index, packet.pos)
            if packet.stream_index == streams[0].index:
                reached = max(reached, packet.pos or 0)
                yield packet
        if max(starts.values(), default=0) > reached:
            raise InputError(
                f"{path} goes on in a second video stream after its first has ended, as joined "
                "recordings do. Use the original files."
            )

    with open_container(path) as container:
        second = 1 / float(picture_streams(container)[0].time_base or 1)
        # Reordered frames arrive up to 16 steps early, which matters in a time-lapse.
        return _end_of(path, packets(container), step, LONGEST_DROPOUT * second + 16 * step)


def _end_of(path: Path, packets: Iterable[av.Packet], step: float, gap: float) -> float | None:
    """When the last packet ends. Raises if the timestamps jump, as where recordings were joined.

    A keyframe is never earlier than the frames before it, unless the clock has restarted.
    """
    end = None
    for packet in packets:
        if packet.pts is None:
            continue
        if end is None:
            end = float(packet.pts)
        jump = packet.pts - end
        if jump > gap or (packet.is_keyframe and jump < -3 * max(step, packet.duration or 0)):
            seconds = jump * float(packet.time_base or 1)
            raise InputError(
                f"The clock of {path} jumps by {seconds:+.1f} s, as where "
                "recordings were joined end to end. Use the original files, or give it one clock, "
                "as `ffmpeg -i INPUT -c copy OUTPUT.mp4` does for MPEG-TS."
            )
        end = max(end, packet.pts + (packet.duration or step))
    return end
