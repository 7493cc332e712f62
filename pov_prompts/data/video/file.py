"""Decoding a video file by timestamp."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.extras import naming_extras
from pov_prompts.data.video.pixels import measurements, require_brightness, to_rgb
from pov_prompts.data.video.timing import MAX_SIDE, OVERRUN, ROUNDING, Footage, Frame, Size

with naming_extras():
    import av
    from av.video.reformatter import VideoReformatter

BLIND_SEEK = 5.0
"""Where a file does not list its keyframes, seek only across gaps of this many seconds."""

_SELF_TIMED = ("mpegvideo", "m4v")
"""Bare streams whose own headers must state the rate."""

# Before release 19, PyAV refuses a file whose tags are not UTF-8 unless it is told otherwise.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__[:2]) < 19 else {}


def open_container(path: Path) -> av.container.InputContainer:
    """By its absolute path, so that FFmpeg never takes a name for a protocol."""
    return av.open(str(path.absolute()), "r", **_ANY_TAGS)


def picture_streams(container: av.container.InputContainer) -> list[av.VideoStream]:
    """The video streams that are not cover art."""
    cover = av.stream.Disposition.attached_pic
    return [stream for stream in container.streams.video if not stream.disposition & cover]


class VideoFile(Footage):
    """The first video stream of a file. Positions inside are ticks of the stream's time base."""

    def __init__(self, path: Path, fps: float | None = None) -> None:
        self.path = path
        self._scaler = VideoReformatter()
        self._targets: Sequence[float] = ()
        # Where decoding stands: the frame on screen at `_reached`, and the next if it is known.
        self._held: list[av.VideoFrame | None] = []
        self._reached = -math.inf
        with self._named_errors():
            self._open()
            try:
                self._measure(fps)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self._container.close()

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise InputError(f"{self.path} cannot be decoded: {error.strerror}.") from None

    def _open(self) -> None:
        self._container = open_container(self.path)
        streams = picture_streams(self._container)
        is_text = self._container.format.name == "tty"  # FFmpeg would draw it.
        if is_text or not streams or streams[0].codec_context is None:
            self.close()
            raise InputError(f"{self.path} has no picture: there is no video stream to decode.")
        self._stream = streams[0]
        self._stream.codec_context.thread_count = 1  # Loader workers are the parallelism.

    def _measure(self, fps: float | None) -> None:
        stream = self._stream
        if max(stream.codec_context.width, stream.codec_context.height) > MAX_SIDE:
            raise InputError(f"{self.path} is more than {MAX_SIDE:,} pixels wide or high.")
        kind = self._container.format
        single = kind.name == "image2" or kind.name.endswith("_pipe")
        no_clock = kind.flags & av.format.Flags.no_timestamps.value
        bare = single or (no_clock and kind.name not in _SELF_TIMED)
        if bare and not single and kind.name != "mjpeg":  # In the others, seeking loses count.
            raise self._untimed()
        self._decoded = self._decode(after_seek=False)
        self._held = [first := next(self._decoded, None)]
        if first is None:
            raise InputError(f"{self.path} has no picture: none of its frames can be decoded.")
        self._origin, self._tick = _ticks(first), float(stream.time_base or 1)
        average = None if kind.name in _SELF_TIMED else stream.average_rate
        self.fps = float(average or stream.guessed_rate or 25)
        if single and next(self._decoded, None) is not None:
            raise self._untimed()
        if bare:  # FFmpeg has made up a rate.
            self.timed = fps is not None
            self._tick, self.fps = self._tick * self.fps / (fps or self.fps), fps or self.fps

        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = (
            (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), "=i4")[:5]
        )
        self._sideways = abs(b) > abs(a)
        down, across = (b, c) if self._sideways else (d, a)
        self._flips = np.s_[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
        stretch = float(stream.sample_aspect_ratio or 1)
        width = round(first.width * stretch) if abs(stretch - 1) > 0.01 else first.width
        self.size = (width, first.height) if self._sideways else (first.height, width)

        self.duration = 1 / self.fps if single else (self._find_end() - self._origin) * self._tick
        self._check_depth(first)

    def _untimed(self) -> InputError:
        return InputError(
            f"{self.path} has no timestamps: it is a bare stream. Put it in a container at the "
            "rate it was filmed at, as in `ffmpeg -r 30 -i INPUT OUTPUT.mp4`."
        )

    def _check_depth(self, first: av.VideoFrame) -> None:
        """Cameras make video of up to 12 bits. Deeper pixels may be measurements."""
        bits = first.format.components[0].bits
        if "f16" in first.format.name or bits > 16:
            raise measurements(self.path, "floating-point or 32-bit values")
        if bits > 12:
            times = np.linspace(0, self.duration, 8, endpoint=False).tolist()
            frames = self._walk(times, between=False)
            wide = (frame.to_ndarray(format="gray16le", threads=1)[::2, ::2] for frame in frames)
            require_brightness(self.path, wide)

    def _find_end(self) -> float:
        """Trust the stream's header where it is exact, and otherwise read the last packets."""
        stream, kind = self._stream, self._container.format.name
        start = self._origin if kind == "avi" else stream.start_time or 0
        if stream.duration and not kind.startswith("mpeg"):
            return start + stream.duration
        self._held, usual = [], 1 / (self.fps * self._tick)
        near_end = start + int(stream.duration - 1 / self._tick) if stream.duration else 2**40
        for position in (max(near_end, self._origin), self._origin):
            self._container.seek(position, stream=self._stream)
            packets = self._container.demux(self._stream)
            ends = (p.pts + (p.duration or usual) for p in packets if p.pts is not None)
            if (end := max(ends, default=None)) is not None:
                return end
        return self._origin + usual

    def _packets(self, *, after_seek: bool) -> Iterator[av.Packet]:
        """Packets from where the container stands; after a seek, from the next keyframe."""
        packets = self._container.demux(self._stream)
        if not after_seek:
            return packets
        if self._container.format.name == "mpeg":  # The first chunk's times can be a frame off.
            next(packets, None)
            packets = dropwhile(lambda packet: packet.pos is None, packets)
        return dropwhile(lambda packet: not packet.is_keyframe or packet.pts is None, packets)

    def _decode(self, *, after_seek: bool) -> Iterator[av.VideoFrame]:
        """Frames in the order they are shown. Some that no target falls on are left out."""
        frames = self._decode_packets(after_seek)
        if self._container.format.name == "avi" and self._stream.codec_context.has_b_frames:
            return _timed_by_arrival(frames, None if after_seek else 0)
        return frames

    def _decode_packets(self, after_seek: bool) -> Iterator[av.VideoFrame]:
        codec = self._stream.codec_context
        newest = earliest = -math.inf
        for number, packet in enumerate(self._packets(after_seek=after_seek)):
            if (pts := packet.pts) is not None:
                if after_seek and not number:
                    earliest = pts  # Frames shown before the keyframe refer to ones we skipped.
                # A frame that arrives after a later one leaves the screen by that one's time.
                # If the next target is later still, it matters only if other frames refer to it.
                targets = self._targets
                following = bisect_left(targets, pts)
                unseen = following < len(targets) and pts < newest <= targets[following]
                if codec.name == "h264":
                    codec.skip_frame = "NONREF" if unseen else "DEFAULT"
                newest = max(newest, pts)
            for frame in codec.decode(packet):
                if frame.pts is None:
                    raise self._untimed()
                if frame.pts >= earliest:
                    yield frame

    def _seek(self, target: float) -> av.VideoFrame:
        """Go to a frame at or before `target`, backing off if the container lands after it."""
        position, step = target, 0.25 / self._tick
        while position > self._origin:
            self._container.seek(int(position), stream=self._stream)
            self._decoded = self._decode(after_seek=True)
            frame = next(self._decoded, None)
            if frame is not None and _ticks(frame) <= target:
                return frame
            position, step = position - step, step * 2
        self.close()
        self._open()
        self._decoded = self._decode(after_seek=False)
        return next(self._decoded)

    def _worth_seeking(self, position: int, target: float) -> bool:
        index = self._stream.index_entries
        found = index.search_timestamp(int(target))
        if found >= 0 and position < index[found].timestamp:
            return True
        unlisted = not len(index) or index[len(index) - 1].timestamp < target
        return unlisted and (target - position) * self._tick > BLIND_SEEK

    def _walk(self, times: Sequence[float], *, between: bool) -> Iterator[av.VideoFrame]:
        """The frame on screen at each time or, with `between`, all from the first to the last."""
        targets = [self._origin + (max(time, 0) + ROUNDING) / self._tick for time in times]
        self._targets = () if between else targets
        with self._named_errors():
            (shown, *ahead), self._held = self._held or [None], []
            passed = targets[0] < self._reached
            if shown is None or passed or self._worth_seeking(_ticks(shown), targets[0]):
                shown, ahead = self._seek(targets[0]), []
            coming = ahead[0] if ahead else next(self._decoded, None)
            for number, target in enumerate(targets):
                may_seek = number and not between and coming is not None
                if may_seek and self._worth_seeking(_ticks(coming), target):
                    shown = self._seek(target)
                    coming = next(self._decoded, None)
                while coming is not None and _ticks(coming) <= target:
                    shown, coming = coming, next(self._decoded, None)
                    if between and number:
                        yield shown
                if coming is None:
                    self._check_reaches(shown, times[number])
                if not (between and number):
                    yield shown
            self._held, self._reached = [shown, coming], targets[-1]

    def _check_reaches(self, last: av.VideoFrame, time: float) -> None:
        end = (_ticks(last) + last.duration - self._origin) * self._tick
        if time > end + OVERRUN:
            raise InputError(
                f"{self.path} has no frame at {time:g} s: its picture stops at {end:g} s. "
                "The file may be cut short."
            )

    def _upright(self, frames: Iterator[av.VideoFrame], size: Size | None) -> Iterator[Frame]:
        height, width = (size or self.size)[:: -1 if self._sideways else 1]
        previous = None
        for frame in frames:
            if frame is not previous:
                with self._named_errors():
                    pixels = to_rgb(self._scaler, frame, width, height)
                pixels = (pixels.swapaxes(0, 1) if self._sideways else pixels)[self._flips]
                time = (_ticks(frame) - self._origin) * self._tick
                previous, result = frame, Frame(time, np.ascontiguousarray(pixels))
            yield result

    def frames_at(self, times: Sequence[float], size: Size | None = None) -> Iterator[Frame]:
        return self._upright(self._walk(times, between=False), size)

    def frames_between(self, start: float, end: float, size: Size | None = None) -> Iterator[Frame]:
        return self._upright(self._walk([start, end], between=True), size)


def _timed_by_arrival(frames: Iterator[av.VideoFrame], last: int | None) -> Iterator[av.VideoFrame]:
    """AVI stores no presentation times, and FFmpeg's guesses go wrong once frames are reordered."""
    for frame in frames:
        if frame.dts is not None:
            last = frame.dts
        elif last is not None:
            last += frame.duration or 1
        if last is not None:
            frame.pts = last
            yield frame


def _ticks(frame: av.VideoFrame | None) -> int:
    assert frame is not None and frame.pts is not None
    return frame.pts
