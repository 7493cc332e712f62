"""`predict`: labelling new footage."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pov_prompts._utils.errors import InputError
from pov_prompts.cli import options
from pov_prompts.cli.options import load_run, print_json
from pov_prompts.cli.recording_options import (
    PANEL,
    Fps,
    Offsets,
    Window,
    named_videos,
    parse_offsets,
)

Videos = Annotated[
    list[str],
    Argument(help="Videos, frame folders or manifests; or NAME=VIDEO for each camera to fuse."),
]
Outputs = Annotated[
    list[Path] | None,
    Option(
        help="Also write a .csv file with a row for each clip. A timeline can also be .json, .vtt, "
        ".png or .svg. Repeat it for several."
    ),
]
Timeline = Annotated[bool, Option("--timeline", help="Say what happens when, in named segments.")]
Idle = Annotated[
    bool,
    Option(
        help="In a timeline, mark still stretches and unknown actions, and give them no class.",
        rich_help_panel=PANEL,
    ),
]


def predict(
    run: options.RunName,
    videos: Videos,
    view: options.View = None,
    top: Annotated[int, Option(help="How many labels to give for each clip.", min=1)] = 5,
    timeline: Timeline = False,
    out: Outputs = None,
    as_json: options.AsJson = False,
    overwrite: options.Overwrite = False,
    window: Window = None,
    offsets: Offsets = None,
    idle: Idle = True,
    fps: Fps = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    int8: options.Int8 = False,
    skip_still: options.SkipStill = False,
    workers: options.Workers = None,
    cache: options.Cache = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Label clips, or say what happens when in a long video.

    Example: pov-prompts predict run wrist.mp4 --view wrist --timeline --out chapters.vtt

    The rows of a manifest use their own views, unless --view is given. A timeline fuses the rows
    of one event, or videos given as front=a.mp4 side=b.mp4, after synchronising them.
    """
    from pov_prompts.data.manifest import Manifest, Row, read_manifest
    from pov_prompts.report.tables import print_predictions
    from pov_prompts.report.timeline import check_outputs, print_timelines, write_timeline
    from pov_prompts.runs.predict import predict, write_predictions
    from pov_prompts.runs.rows import readable_rows, respelled
    from pov_prompts.runs.timeline import fused_timeline, predict_timelines
    from pov_prompts.training.runtime import Runtime

    cameras, starts = named_videos(videos), parse_offsets(offsets)
    if cameras and not timeline:
        raise InputError("NAME=VIDEO is for timelines. Add --timeline.")
    if cameras and view:
        raise InputError("NAME=VIDEO already says which camera each video is. Leave out --view.")
    if starts and not cameras:
        raise InputError("--offsets is for videos that are given as NAME=VIDEO.")
    out = list(dict.fromkeys(out or ()))
    if not timeline and (others := [path for path in out if path.suffix.lower() != ".csv"]):
        raise InputError(f"{others[0]} must end in .csv. Add --timeline for the other formats.")
    check_outputs(out, overwrite=overwrite)
    runtime = Runtime(precision, workers, device=device, int8=int8, skip_still=skip_still)
    loaded = load_run(run, revision, subfolder, cache)
    loaded.model.view_prompts.index(view)
    rows = []
    for path in map(Path, () if cameras else videos):
        listing = path.suffix.lower() in (".csv", ".tsv", ".txt")
        rows += read_manifest(path, require_view=False).rows if listing else [Row(path, fps=fps)]
    rows = readable_rows(respelled(Manifest(Path(videos[0]), rows), loaded.model))
    if timeline and out and len({row.moment or index for index, row in enumerate(rows)}) > 1:
        raise InputError("--out holds one timeline. Give one video, or NAME=VIDEO to fuse several.")

    if cameras:
        results = [
            fused_timeline(
                loaded, cameras, runtime, window=window, offsets=starts, fps=fps, idle=idle
            )
        ]
    elif timeline:
        results = predict_timelines(loaded, rows, runtime, view=view, window=window, idle=idle)
    else:
        results = predict(loaded, rows, runtime, view=view, top=top, window=window)
    if runtime.rank == 0:
        if timeline and out:
            write_timeline(out, results[0]["segments"], overwrite=overwrite)
        for path in () if timeline else out:
            write_predictions(path, rows, results, overwrite=overwrite)
        (print_json if as_json else print_timelines if timeline else print_predictions)(results)
