"""Opening the video of a manifest's row."""

from collections.abc import Iterator
from contextlib import contextmanager

from pov_prompts.data.footage import Footage
from pov_prompts.data.manifest import Row
from pov_prompts.data.video import open_video
from pov_prompts.errors import InputError


@contextmanager
def open_row(row: Row) -> Iterator[Footage]:
    """Open the row's video. An error inside the block names the row."""
    try:
        with open_video(row.video, row.fps) as video:
            yield video
    except InputError as error:
        raise InputError(row.locate(error)) from None
