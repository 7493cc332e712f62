"""Decoding a video file by timestamp."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.extras import naming_extras
from pov_prompts.data.video.container import find_end, open_container, picture_streams, stated_end
from pov_prompts.data.video.pixels import (
    fitted,
    has_colour,
    measurements,
    require_brightness,
    same_shape,
    to_rgb,
)
from pov_prompts.data.video.releases import ONE_THREAD, header_crop, keyframe_index
from pov_prompts.data.video.timing import MAX_SIDE, OVERRUN, ROUNDING, Frame, Size, VideoReader

with naming_extras():
    import av
    from av.video.reformatter import VideoReformatter
    from PIL import Image

BLIND_SEEK = 5.0
"""Where a file does not list its keyframes, seek only across gaps of this many seconds."""

_SELF_TIMED = ("mpegvideo", "m4v")
"""Bare streams whose own headers must state the rate."""


class _Decoded(NamedTuple):
    """A frame, its timestamp, and the width of its pixels over their height."""

    frame: av.VideoFrame
    ticks: int
    stretch: float


class VideoFile(VideoReader):
    """The first video stream of a file. Positions inside are ticks of the stream's time base."""

    def __init__(self, path: Path, fps: float | None = None) -> None:
        self.path = path
        self._scaler = VideoReformatter()
        self._targets: Sequence[float] = ()
        # The decoder's position: the frame on screen at `_reached`, and the next one if already
        # decoded.
        self._held: list[_Decoded | None] = []
        self._reached = -math.inf
        self._first_stretch = 0.0
        with self._named_errors():
            self._open()
            try:
                self._measure(fps)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self._container.close()

    def inspect(self) -> None:
        self.read([0], (16, 16))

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
        self._stream.codec_context.thread_count = 1  # Loader workers already run in parallel.

    def _measure(self, fps: float | None) -> None:
        stream = self._stream
        if max(stream.codec_context.width, stream.codec_context.height) > MAX_SIDE:
            raise InputError(f"{self.path} is more than {MAX_SIDE:,} pixels wide or high.")
        kind = self._container.format
        single = kind.name == "image2" or kind.name.endswith("_pipe")
        no_clock = kind.flags & av.format.Flags.no_timestamps.value
        bare = single or (no_clock and kind.name not in _SELF_TIMED)
        # In other bare streams, the frame number is lost after a seek.
        if bare and not single and kind.name != "mjpeg":
            raise self._untimed()
        self._crop = header_crop(stream)
        self._decoded = self._decode(after_seek=False)
        self._held = [first := next(self._decoded, None)]
        if first is None:
            raise InputError(f"{self.path} has no picture: none of its frames can be decoded.")
        self._origin, self._tick = first.ticks, float(stream.time_base or 1)
        average = None if kind.name in _SELF_TIMED else stream.average_rate
        self.fps = float(average or stream.guessed_rate or 25)
        if single and next(self._decoded, None) is not None:
            raise self._untimed()
        if bare:  # FFmpeg has made up a rate.
            self.timed = fps is not None
            self._tick, self.fps = self._tick * self.fps / (fps or self.fps), fps or self.fps

        matrix = first.frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = (
            (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), "=i4")[:5]
        )
        self._sideways = abs(b) > abs(a)
        down, across = (b, c) if self._sideways else (d, a)
        self._flips = np.s_[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
        self._shape = self._shape_of(first)
        self.size = (self._shape[1], self._shape[0]) if self._sideways else self._shape

        step = 1 / (self.fps * self._tick)
        end = self._origin + step if single else stated_end(self._container, self._origin)
        if end is None:
            self._held, end = [], find_end(self.path, self._container, self._origin, step)
        self.duration = (end - self._origin) * self._tick
        self._check_depth(first.frame)

    def _shape_of(self, decoded: _Decoded) -> Size:
        """A frame's height and width once it is cropped and its pixels are square."""
        top, bottom, left, right = self._crop
        height, width = decoded.frame.height - top - bottom, decoded.frame.width - left - right
        if min(height, width) < 1:
            raise InputError(f"{self.path} has a crop in its header that leaves no picture.")
        return height, round(width * decoded.stretch) if abs(decoded.stretch - 1) > 0.01 else width

    def _untimed(self) -> InputError:
        return InputError(
            f"{self.path} has no timestamps: it is a bare stream. Put it in a container at the "
            "rate it was filmed at, as in `ffmpeg -r 30 -i INPUT OUTPUT.mp4`."
        )

    def _check_depth(self, first: av.VideoFrame) -> None:
        """Refuse depth or thermal video, which has many bits but uses little of their range."""
        layout = first.format
        bits = layout.components[0].bits
        if "f16" in layout.name or bits > 16:
            raise measurements(self.path, "floating-point or 32-bit values")
        if bits < (9 if layout.name.startswith("gray") else 12):
            return
        times = np.linspace(0, self.duration, 8, endpoint=False).tolist()

        def sample() -> Iterator[av.VideoFrame]:
            return (decoded.frame for decoded in self._walk(times, between=False))

        if bits > 12 or not any(map(has_colour, sample())):
            wide = (frame.to_ndarray(format="gray16le", **ONE_THREAD) for frame in sample())
            require_brightness(self.path, (picture[::2, ::2] for picture in wide), bits)

    def _packets(self, *, after_seek: bool) -> Iterator[av.Packet]:
        """Packets from where the container stands; after a seek, from the next keyframe."""
        packets = self._container.demux(self._stream)
        if not after_seek:
            return packets
        if self._container.format.name == "mpeg":  # The first chunk's times can be a frame off.
            next(packets, None)
            packets = dropwhile(lambda packet: packet.pos is None, packets)
        return dropwhile(lambda packet: not packet.is_keyframe or packet.pts is None, packets)

    def _decode(self, *, after_seek: bool) -> Iterator[_Decoded]:
        """Frames in presentation order. Some that no requested time needs are skipped."""
        frames = self._decode_packets(after_seek)
        if self._container.format.name == "avi" and self._stream.codec_context.has_b_frames:
            return _timed_by_arrival(frames, None if after_seek else 0)
        return frames

    def _decode_packets(self, after_seek: bool) -> Iterator[_Decoded]:
        codec = self._stream.codec_context
        newest = earliest = -math.inf
        stretch = None
        for number, packet in enumerate(self._packets(after_seek=after_seek)):
            if (pts := packet.pts) is not None:
                if after_seek and not number:
                    earliest = pts  # Frames shown before the keyframe refer to ones we skipped.
                # A reordered frame (a B-frame) is off the screen by the time of the newest frame so
                # far. If the next requested time is no earlier than that, decode it only if other
                # frames refer to it.
                targets = self._targets
                following = bisect_left(targets, pts)
                unseen = following < len(targets) and pts < newest <= targets[following]
                if codec.name == "h264":
                    codec.skip_frame = "NONREF" if unseen else "DEFAULT"
                newest = max(newest, pts)
            for frame in codec.decode(packet):
                if frame.pts is None:
                    raise self._untimed()
                if stretch is None or frame.key_frame:
                    stretch = self._stretch()
                if frame.pts >= earliest:
                    yield _Decoded(frame, frame.pts, stretch)

    def _stretch(self) -> float:
        """The pixel aspect ratio: the container's, unless the stream changes it midway."""
        coded = float(self._stream.codec_context.sample_aspect_ratio or 1)
        self._first_stretch = self._first_stretch or coded
        if coded != self._first_stretch:
            return coded
        return float(self._stream.sample_aspect_ratio or 1)

    def _seek(self, target: float) -> _Decoded:
        """Go to a frame at or before `target`, backing off if the container lands after it."""
        position, step = target, 0.25 / self._tick
        while position > self._origin:
            self._container.seek(int(position), stream=self._stream)
            self._decoded = self._decode(after_seek=True)
            frame = next(self._decoded, None)
            if frame is not None and frame.ticks <= target:
                return frame
            position, step = position - step, step * 2
        self.close()
        self._open()
        self._decoded = self._decode(after_seek=False)
        return next(self._decoded)

    def _worth_seeking(self, position: int, target: float) -> bool:
        index = keyframe_index(self._stream)
        found = index.search_timestamp(int(target)) if len(index) else -1
        if found >= 0 and position < index[found].timestamp:
            return True
        unlisted = not len(index) or index[len(index) - 1].timestamp < target
        return unlisted and (target - position) * self._tick > BLIND_SEEK

    def _walk(self, times: Sequence[float], *, between: bool) -> Iterator[_Decoded]:
        """The frame on screen at each time or, with `between`, all from the first to the last."""
        targets = [self._origin + (max(time, 0) + ROUNDING) / self._tick for time in times]
        self._targets = () if between else targets
        with self._named_errors():
            (shown, *ahead), self._held = self._held or [None], []
            passed = targets[0] < self._reached
            if shown is None or passed or self._worth_seeking(shown.ticks, targets[0]):
                shown, ahead = self._seek(targets[0]), []
            coming = ahead[0] if ahead else next(self._decoded, None)
            for number, target in enumerate(targets):
                may_seek = number and not between
                if may_seek and coming and self._worth_seeking(coming.ticks, target):
                    shown = self._seek(target)
                    coming = next(self._decoded, None)
                while coming is not None and coming.ticks <= target:
                    shown, coming = coming, next(self._decoded, None)
                    if between and number:
                        yield shown
                if coming is None:
                    self._check_reaches(shown, times[number])
                if not (between and number):
                    yield shown
            self._held, self._reached = [shown, coming], targets[-1]

    def _check_reaches(self, last: _Decoded, time: float) -> None:
        end = (last.ticks + last.frame.duration - self._origin) * self._tick
        if time > end + OVERRUN:
            raise InputError(
                f"{self.path} has no frame at {time:g} s: its picture stops at {end:g} s. "
                "The file may be cut short."
            )

    def _upright(self, frames: Iterator[_Decoded], size: Size | None) -> Iterator[Frame]:
        height, width = (size or self.size)[:: -1 if self._sideways else 1]
        previous = None
        for decoded in frames:
            if decoded is not previous:
                pixels = self._pixels(decoded, height, width)
                pixels = (pixels.swapaxes(0, 1) if self._sideways else pixels)[self._flips]
                time = (decoded.ticks - self._origin) * self._tick
                previous, result = decoded, Frame(time, np.ascontiguousarray(pixels))
            yield result

    def _pixels(self, decoded: _Decoded, height: int, width: int) -> np.ndarray:
        frame, shape, codec = decoded.frame, self._shape_of(decoded), self._stream.codec_context
        try:
            if not any(self._crop) and same_shape(shape, self._shape):
                return to_rgb(self._scaler, frame, width, height, codec)
            whole = to_rgb(self._scaler, frame, frame.width, frame.height, codec)
        except InputError as error:
            raise InputError(f"{self.path} {error}") from None
        top, bottom, left, right = self._crop
        kept = whole[top : frame.height - bottom, left : frame.width - right]
        return fitted(Image.fromarray(kept), shape, self._shape, (height, width))

    def frames_at(self, times: Sequence[float], size: Size | None = None) -> Iterator[Frame]:
        return self._upright(self._walk(times, between=False), size)

    def frames_between(self, start: float, end: float, size: Size | None = None) -> Iterator[Frame]:
        return self._upright(self._walk([start, end], between=True), size)


def _timed_by_arrival(frames: Iterator[_Decoded], last: int | None) -> Iterator[_Decoded]:
    """AVI stores no presentation times, and FFmpeg's guesses go wrong once frames are reordered."""
    for decoded in frames:
        if decoded.frame.dts is not None:
            last = decoded.frame.dts
        elif last is not None:
            last += decoded.frame.duration or 1
        if last is not None:
            yield decoded._replace(ticks=last)
