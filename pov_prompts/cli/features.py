"""`features`: clip features of long videos."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from pov_prompts._utils.errors import InputError
from pov_prompts.cli.long_video_options import MORE
from pov_prompts.cli.options import Device, Overwrite, Precision, RunName, View, load_run


def features(
    run: RunName,
    videos: Annotated[list[Path], Argument(help="Video files, or folders of frames.")],
    out: Annotated[
        Path, Option(help="The folder to write to, or for one video a .safetensors file.")
    ] = Path(),
    view: View = None,
    window: Annotated[float, Option(help="Seconds of video behind each row of features.")] = 2.0,
    stride: Annotated[float, Option(help="Seconds from one row to the next.")] = 0.25,
    batch_size: Annotated[
        int | None,
        Option(
            min=1, help="Clips in a batch. By default, what suits the device.", rich_help_panel=MORE
        ),
    ] = None,
    fps: Annotated[
        float | None,
        Option(help="Frames a second, which a folder of frames needs.", rich_help_panel=MORE),
    ] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Save timed clip features of each video, as NAME.safetensors.

    Example: pov-prompts features run kitchen.mp4 --view head
    """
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
        device=device,
        overwrite=overwrite,
    ):
        typer.echo(target)
