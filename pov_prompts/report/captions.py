"""Showing a live label: as text, and drawn on a video."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from pov_prompts._utils.errors import InputError, listed, printable
from pov_prompts._utils.extras import naming_extras
from pov_prompts._utils.files import new_file, refuse_existing
from pov_prompts.data.video.live import VideoWriter
from pov_prompts.data.video.timing import Frame
from pov_prompts.report.tables import NONE_OF_THESE
from pov_prompts.training.live import Answer

with naming_extras():
    from PIL import Image, ImageDraw, ImageFont

SUFFIXES = (".mp4", ".mkv", ".mov")


def caption(answer: Answer) -> str:
    if answer.label is None:
        return NONE_OF_THESE
    return f"{printable(answer.label)} {answer.probability:.0%}"


@cache
def _font(size: int) -> Any:
    """matplotlib's, if it is installed, since Pillow's own has few letters beyond ASCII."""
    try:
        from matplotlib.font_manager import findfont
    except ImportError:
        return ImageFont.load_default(size)
    return ImageFont.truetype(findfont("DejaVu Sans"), size)


class CaptionedVideo(VideoWriter):
    """Draws the latest answer at the top left of each frame."""

    _text = ""

    def add(self, frame: Frame, answer: Answer | None) -> None:
        self._text = caption(answer) if answer else self._text
        picture = Image.fromarray(frame.pixels)
        if self._text:
            draw, font = ImageDraw.Draw(picture), _font(max(8, min(picture.size) // 16))
            _, _, right, bottom = draw.textbbox((2, 0), self._text, font)
            draw.rectangle((0, 0, right + 2, bottom + 2), "black")
            draw.text((2, 0), self._text, "white", font)
        self.write(Frame(frame.time, np.asarray(picture)))


@contextmanager
def captioned_video(path: Path, *, overwrite: bool = False) -> Iterator[CaptionedVideo]:
    """The video becomes `path` when the block ends. After an error, it holds the frames so far."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path} must end in one of {listed(SUFFIXES)}.")
    refuse_existing(path, overwrite=overwrite)
    stop = None
    with new_file(path, overwrite=overwrite) as staged, closing(CaptionedVideo(staged)) as video:
        try:
            yield video
        except BaseException as error:
            if video.is_empty:  # With no frames, keep any earlier file.
                raise
            stop = error
    if stop:
        raise stop
