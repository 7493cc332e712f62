"""`steps`: the steps of a long video, with no labels."""

from pathlib import Path
from typing import Annotated

from typer import Option

from pov_prompts._utils.errors import InputError
from pov_prompts.cli.long_video_options import (
    AnyExtractor,
    Extractor,
    Outputs,
    Rate,
    Seed,
    Stride,
    View,
    Window,
    read_features,
)
from pov_prompts.cli.options import AsJson, Device, Overwrite, print_json


def steps(
    source: Path,
    rate: Rate = None,
    steps: Annotated[int, Option(help="How many different steps to find.")] = 7,
    method: Annotated[
        str | None, Option(help="sticky (default), ordered, kmeans, spectral, chunks, random.")
    ] = None,
    model: Annotated[str | None, Option(help="Cluster a trained temporal model's nodes.")] = None,
    run: Extractor = None,
    view: View = None,
    window: Window = None,
    stride: Stride = None,
    any_extractor: AnyExtractor = False,
    device: Device = "auto",
    seed: Seed = 0,
    out: Outputs = None,
    as_json: AsJson = False,
    overwrite: Overwrite = False,
) -> None:
    """Find the steps of a video, with no labels."""
    from pov_prompts import temporal
    from pov_prompts.report import timeline
    from pov_prompts.runs.long_videos import load_model

    timeline.check_outputs(out or [], overwrite=overwrite)
    if model and method:
        raise InputError("Give --method or --model, not both.")
    loaded = load_model(model, device, any_extractor) if model else None
    (video,) = read_features(
        [source],
        loaded.config if loaded else None,
        rate=rate,
        run=run,
        view=view,
        window=window,
        stride=stride,
        device=device,
    )
    if loaded:
        found = temporal.learn_procedure(loaded, video, steps, seed=seed)
    else:
        found = temporal.find_steps(video, steps, method=method or "sticky", seed=seed)
    rows = [{"start": step.start, "end": step.end, "step": step.label} for step in found]
    timeline.write_timeline(out or [], rows, overwrite=overwrite)
    if as_json:
        print_json(timeline.rounded(rows))
    else:
        timeline.print_rows(str(source), rows)
