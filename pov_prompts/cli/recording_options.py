"""Options of the commands that take uncut recordings."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from pov_prompts._utils.errors import InputError

PANEL = "Long videos"

Window = Annotated[
    float | None,
    Option(
        help="The seconds that one action usually lasts. Longer footage is cut into such windows.",
        show_default="the length of the run's training clips",
        rich_help_panel=PANEL,
    ),
]
Offsets = Annotated[
    str | None,
    Option(
        help="The second at which each NAME=VIDEO starts on a shared clock, such as 0,3.5,-2. "
        "Give 0,0,0 for files that start together.",
        show_default="found from sound or motion",
        rich_help_panel=PANEL,
    ),
]
Fps = Annotated[
    float | None,
    Option(
        help="The frame rate of folders of frames. Video files have their own.",
        rich_help_panel=PANEL,
    ),
]


def named_videos(arguments: Sequence[str | Path]) -> dict[str, Path] | None:
    """The videos by camera if the arguments are NAME=VIDEO, and None if they are plain paths."""
    texts = list(map(str, arguments))
    plain = [text for text in texts if "=" not in text or os.path.lexists(text)]
    if len(plain) == len(texts):
        return None
    if plain:
        raise InputError(f"{plain[0]} has no camera's name. Give every video as NAME=VIDEO.")
    videos: dict[str, Path] = {}
    for text in texts:
        name, _, video = text.partition("=")
        if not (name and video):
            raise InputError(f"{text!r} must be NAME=VIDEO, such as front=a.mp4.")
        if name in videos:
            raise InputError(f"The camera {name!r} is given twice. Give one video for each.")
        videos[name] = Path(video).expanduser()  # Not every shell does this after a "=".
    return videos


def parse_offsets(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--offsets must be seconds, such as 0,3.5,-2, not {text!r}.") from None
