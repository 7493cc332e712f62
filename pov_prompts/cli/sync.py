"""`sync`: the offsets between videos that were started by hand."""

from pathlib import Path
from typing import Annotated

import typer

from pov_prompts._utils.errors import InputError
from pov_prompts.cli import options
from pov_prompts.cli.recording_options import Fps


def sync(
    videos: Annotated[list[Path], typer.Argument(help="Two or more videos of one scene.")],
    as_json: options.AsJson = False,
    fps: Fps = None,
) -> None:
    """Find when each video starts, on the first one's clock.

    Example: pov-prompts sync front.mp4 side.mp4 wrist.mp4

    It goes by sound, or else by motion. Where neither settles it, it says "cannot tell" and fails.
    """
    from pov_prompts.data.sync.clocks import cannot_tell, synchronise
    from pov_prompts.report.timeline import print_offsets

    if len(videos) < 2:
        raise InputError("Give two or more videos to synchronise.")
    clocks = synchronise(videos, fps=fps)
    rows = [
        {
            "video": str(video),
            "offset": clock and round(clock.offset, 3) + 0.0,
            "drift": clock and round(clock.drift, 7),
            "cue": clock and clock.cue,
        }
        for video, clock in zip(videos, clocks, strict=True)
    ]
    (options.print_json if as_json else print_offsets)(rows)
    if None in clocks:
        raise InputError(cannot_tell(videos, clocks))
