"""What differs between the supported releases of PyAV. LeRobot requires release 15."""

import re
import struct
import threading
from collections.abc import Sequence
from typing import Any

from pov_prompts._utils.extras import naming_extras

with naming_extras():
    import av

_RELEASE = int(av.__version__.partition(".")[0])
_LOG_LOCK = threading.Lock()

ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if _RELEASE < 19 else {}
"""Options for `av.open`, so that it accepts tags that are not UTF-8."""

ONE_THREAD: dict[str, Any] = {"threads": 1} if _RELEASE >= 17 else {}
"""Options for `reformat`. Earlier releases always use one thread."""

TO_RGB: dict[str, Any] = ONE_THREAD if _RELEASE >= 17 else {"dst_colorspace": 0}
"""The same, for RGB. Earlier releases ignore a frame's matrix unless the output's differs."""

FRAMES_HAVE_TAGS = _RELEASE >= 17
"""Whether a frame has `color_trc` and `color_primaries`. If not, only its decoder has."""


def keyframe_index(stream: av.VideoStream) -> Any:
    """The container's list of places to seek to. It is empty before release 17."""
    return getattr(stream, "index_entries", ())


def header_crop(stream: av.VideoStream) -> Sequence[int]:
    """The pixels that the container's header cuts from the top, bottom, left and right."""
    if hasattr(stream.codec_context, "coded_side_data"):
        crop = stream.codec_context.coded_side_data.get("frame_cropping", bytes(16))
        return struct.unpack_from("<4I", crop)
    with _LOG_LOCK:  # Earlier releases tell it only in FFmpeg's description, which is logged.
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        try:
            description = stream.container.dumps_format()
        finally:
            av.logging.set_level(level)
    ours = re.split(rf"Stream #0:{stream.index}\b", description)[-1].partition("Stream #")[0]
    found = re.search(r"Frame [Cc]ropping: (\d+)/(\d+)/(\d+)/(\d+)", ours)
    left, right, top, bottom = map(int, found.groups() if found else "0000")
    return top, bottom, left, right
