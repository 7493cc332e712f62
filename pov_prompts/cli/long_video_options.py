"""What `features`, `steps` and `temporal` share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pov_prompts._utils.errors import InputError
from pov_prompts.cli.options import load_run

if TYPE_CHECKING:
    from pov_prompts.temporal import Config, Features

FROM_VIDEO, MORE = "Reading a video", "More options"

Rate = Annotated[
    float | None,
    Option(
        help="Rows a second, for features that hold no times. With --run, a folder's frame rate."
    ),
]
Extractor = Annotated[
    str | None,
    Option(help="The trained run that turns a video into features.", rich_help_panel=FROM_VIDEO),
]
View = Annotated[
    str | None,
    Option(
        help="The camera that filmed the video. By default the joint prompt is used.",
        rich_help_panel=FROM_VIDEO,
    ),
]
Window = Annotated[
    float | None,
    Option(
        help="Seconds of video behind each row. By default as the model was trained, or else 2.",
        rich_help_panel=FROM_VIDEO,
    ),
]
Stride = Annotated[
    float | None,
    Option(
        help="Seconds from one row to the next. By default as the model was trained, or else 0.25.",
        rich_help_panel=FROM_VIDEO,
    ),
]
AnyExtractor = Annotated[
    bool,
    Option(
        "--any-extractor",
        help="Accept features that seem to come from another extractor than the model's own.",
        rich_help_panel=MORE,
    ),
]
Outputs = Annotated[
    list[Path] | None,
    Option(help="Also write a .json, .csv, .vtt, .png or .svg file. Repeat it for several."),
]
Seed = Annotated[
    int, Option(min=0, max=2**32, help="The seed of every random choice.", rich_help_panel=MORE)
]


def read_features(
    sources: Sequence[Path],
    config: Config | None,
    *,
    rate: float | None,
    run: str | None,
    view: str | None,
    window: float | None,
    stride: float | None,
    device: str,
) -> list[Features]:
    """Read feature files, or extract videos as the model with `config` was trained."""
    from pov_prompts.temporal import Features
    from pov_prompts.temporal.features.files import SUFFIXES

    for source in sources:
        if source.suffix.lower() not in SUFFIXES and run is None:
            raise InputError(
                f"{source} is not a feature file ({', '.join(SUFFIXES)}). For a video, name the "
                "run that is to extract its features with --run."
            )
        if source.suffix.lower() in SUFFIXES and (run or view or window or stride):
            raise InputError(
                f"{source} holds features already. --run, --view, --window and --stride are for "
                "videos."
            )
    if run is None:
        return [Features.load(source, rate=rate) for source in sources]

    from pov_prompts.runs.features import features_of

    loaded = load_run(run)
    options = {"view": view, "window": window, "stride": stride, "fps": rate, "device": device}
    return [features_of(loaded, source, config, **options) for source in sources]
