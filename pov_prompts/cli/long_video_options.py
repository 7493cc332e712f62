"""What `features`, `steps` and `temporal` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pov_prompts._utils.errors import InputError
from pov_prompts.cli.options import (
    load_run,
)

if TYPE_CHECKING:
    from pov_prompts.temporal import Features

Source = Annotated[
    Path, Argument(help="Features (.npy, .npz, .safetensors), or a video with --run.")
]
Rate = Annotated[float | None, Option(help="Rows a second, if the features hold no times.")]
Extractor = Annotated[str | None, Option(help="The run that turns a video into features.")]
View = Annotated[str | None, Option(help="The camera. By default, the joint prompt.")]
Outputs = Annotated[
    list[Path] | None, Option(help="Also write a .json, .csv, .vtt, .png or .svg; repeatable.")
]
Seed = Annotated[int, Option(min=0, max=2**32, help="Seeds every random choice.")]


def read_features(
    source: Path, rate: float | None, run: str | None, view: str | None
) -> "Features":
    from pov_prompts.temporal import Features
    from pov_prompts.temporal.feature_files import SUFFIXES

    if source.suffix.lower() in SUFFIXES:
        if run or view:
            raise InputError(f"{source} holds features already. --run and --view are for videos.")
        return Features.load(source, rate=rate)
    if run is None:
        raise InputError(
            f"{source} is not a feature file ({', '.join(SUFFIXES)}). For a video, name the run "
            "that is to extract its features with --run."
        )

    from tempfile import TemporaryDirectory

    from pov_prompts.runs.features import extract_features

    with TemporaryDirectory() as folder:
        path = Path(folder, "features.safetensors")
        extract_features(load_run(run), source, path, view=view, fps=rate)
        return Features.load(path)
