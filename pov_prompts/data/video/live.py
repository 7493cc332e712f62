"""Reading frames in order from a file, a pipe, a camera or a stream, and writing them to a file."""

import math
import re
import stat
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.extras import naming_extras
from pov_prompts.data.video.container import LONGEST_DROPOUT, picture_streams
from pov_prompts.data.video.opening import open_video
from pov_prompts.data.video.pixels import to_rgb
from pov_prompts.data.video.releases import ANY_TAGS
from pov_prompts.data.video.timing import Frame, stamp

with naming_extras():
    import av
    from av.video.reformatter import VideoReformatter

TIMEOUT = 10.0
"""An address that sends nothing for this many seconds counts as broken."""

_MILLISECOND = Fraction(1, 1000)


class Source:
    """Where frames come from. Nothing is opened until they are read.

    Args:
        where: A video, a folder of frames, `-` for standard input, a named pipe, a camera such as
            `/dev/video0`, or an address such as `rtsp://...`.
        format: FFmpeg's name for the input, such as `avfoundation`, if it cannot be guessed.
        fps: The frame rate of footage that has no timestamps.

    Attributes:
        name: What to call it in messages. It holds no password.
        is_live: Whether frames keep coming when nobody reads them, as from a camera but not a file.
    """

    def __init__(self, where: str, format: str | None = None, fps: float | None = None) -> None:
        if fps is not None and not 0 < fps < math.inf:
            raise InputError(f"The frame rate must be above 0, not {fps}.")
        self.name, self.is_live, self._fps = where, True, fps
        self._options: dict[str, Any] = {"format": format}
        if where == "-":
            self.name, self._target = "standard input", "pipe:0"
        elif re.match(r"\w+://", where):
            self.name, self._target = re.sub(r"(?<=//).*@|\?.*", "", where), where
            self._options["timeout"] = TIMEOUT
        elif format and not Path(where).exists():  # A device's name or number.
            self._target = where
        else:
            path = Path(where).expanduser()
            stamp(path)
            mode = path.stat().st_mode
            self.is_live = not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))
            self._target = str(path.absolute() if self.is_live else path)
            self._options["format"] = format or ("v4l2" if stat.S_ISCHR(mode) else None)

    def __iter__(self) -> Iterator[Frame]:
        """Every frame, upright and at its own size. Times start at 0 and never go back."""
        if not self.is_live:
            with open_video(self._target, self._fps) as video:
                if not video.timed:
                    raise InputError(f"{self.name} has no timestamps. Give its rate with --fps.")
                yield from video.frames_between(0, video.duration)
            return
        try:
            yield from self._live_frames()
        except InputError as error:
            raise InputError(f"{self.name} {error}") from None
        except (av.FFmpegError, OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{self.name} cannot be read: {cause}.") from None

    def _live_frames(self) -> Iterator[Frame]:
        options = {"analyzeduration": "500000"}  # By default, FFmpeg first studies 5 seconds.
        with av.open(self._target, options=options, **self._options, **ANY_TAGS) as container:
            if not (streams := picture_streams(container)):
                raise InputError("has no picture: there is no video stream to decode.")
            stream, scaler, kind = streams[0], VideoReformatter(), container.format
            is_bare = kind.flags & av.format.Flags.no_timestamps.value or "_pipe" in kind.name
            step = 1 / float(self._fps or stream.guessed_rate or 25)
            time, earlier = -step, None
            for frame in _decoded(container.demux(stream)):
                now = None if is_bare and self._fps else frame.time
                gap = step if now is None or earlier is None else now - earlier
                # If the source's timestamps jump, as after a restart, advance by one usual step.
                time, earlier = time + (gap if 0 < gap < LONGEST_DROPOUT else step), now
                width = round(frame.width * (stream.sample_aspect_ratio or 1))
                pixels = to_rgb(scaler, frame, width, frame.height, stream.codec_context)
                yield Frame(time, np.rot90(pixels, round(frame.rotation / 90)))
            if time < 0:
                raise InputError("has no picture: none of its frames can be decoded.")


def _decoded(packets: Iterator[av.Packet]) -> Iterator[av.VideoFrame]:
    """A stream may be joined midway, or lose data. Packets that cannot be decoded are skipped."""
    for packet in packets:
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            continue


class VideoWriter:
    """Writes frames as H.264 at their own times, all at the size of the first."""

    def __init__(self, path: Path) -> None:
        self._container = av.open(str(path.absolute()), "w")
        self._stream = self._container.add_stream("libx264", options={"preset": "veryfast"})
        self._stream.codec_context.time_base = _MILLISECOND
        self._last = -1

    @property
    def is_empty(self) -> bool:
        return self._last < 0

    def write(self, frame: Frame) -> None:
        if self.is_empty:  # The usual pixel format needs even sides.
            codec = self._stream.codec_context
            codec.height, codec.width = (n + n % 2 for n in frame.pixels.shape[:2])
        picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame.pixels), format="rgb24")
        picture.pts = self._last = max(self._last + 1, round(frame.time / _MILLISECOND))
        picture.time_base = _MILLISECOND
        self._container.mux(self._stream.encode(picture))

    def close(self) -> None:
        with self._container:
            if not self.is_empty:
                self._container.mux(self._stream.encode())
