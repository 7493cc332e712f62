"""`features`: clip features of long videos."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from pov_prompts._utils.errors import InputError
from pov_prompts.cli.long_video_options import (
    View,
)
from pov_prompts.cli.options import (
    Overwrite,
    Precision,
    RunName,
    load_run,
)


def features(
    run: RunName,
    videos: Annotated[list[Path], Argument(help="Video files, or folders of frames.")],
    out: Annotated[Path, Option(help="A folder, or for one video a .safetensors file.")] = Path(),
    view: View = None,
    window: Annotated[float, Option(help="Seconds in each clip.")] = 2.0,
    stride: Annotated[float, Option(help="Seconds from one clip to the next.")] = 0.25,
    batch_size: Annotated[int, Option(min=1, help="Clips held at a time.")] = 8,
    fps: Annotated[float | None, Option(help="The rate of a folder of frames.")] = None,
    precision: Precision = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Save timed clip features of each video, as NAME.safetensors. A stopped job goes on."""
    from pov_prompts.runs.features import extract_all

    if out.suffix.lower() in (".npy", ".npz"):
        raise InputError(
            f"Features are saved as safetensors. Use {out.with_suffix('.safetensors')}."
        )
    targets = [
        out if out.suffix == ".safetensors" else out / f"{v.stem}.safetensors" for v in videos
    ]
    if len(set(targets)) < len(targets):
        raise InputError(f"Two of the videos would share a file in {out}. Extract them separately.")
    for target in extract_all(
        load_run(run),
        dict(zip(targets, videos, strict=True)),
        view=view,
        window=window,
        stride=stride,
        batch_size=batch_size,
        fps=fps,
        precision=precision,
        overwrite=overwrite,
    ):
        typer.echo(target)
