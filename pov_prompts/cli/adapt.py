"""`adapt`: adding a camera to a run."""

from pathlib import Path
from typing import Annotated

import typer

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.cli import options
from pov_prompts.cli import recording_options as recordings
from pov_prompts.cli.options import with_settings
from pov_prompts.runs.settings import MADE_WITH, AdaptSettings


@with_settings(AdaptSettings)
def adapt(
    run: options.RunName,
    footage: Annotated[
        list[str],
        typer.Argument(
            help="A manifest, or uncut videos as NAME=VIDEO. A second manifest, such as the one "
            "from suggest, adds its labels to the first."
        ),
    ],
    view: Annotated[str, typer.Option(help="The new camera, as the footage names it.")],
    out: options.OutFolder,
    settings: AdaptSettings,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    window: recordings.Window = None,
    offsets: recordings.Offsets = None,
    fps: recordings.Fps = None,
    save_manifest: Annotated[
        Path | None,
        typer.Option(
            help="Also write the clips that it learns from to this CSV file.",
            rich_help_panel=recordings.PANEL,
        ),
    ] = None,
    tracker: options.Tracker = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    workers: options.Workers = None,
    cache: options.Cache = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Add a camera to a copy of a run, from its clips, synchronised cameras or a few labels.

    Example: pov-prompts adapt run new.csv --view wrist --out adapted
    """
    from functools import reduce

    from pov_prompts._utils.files import refuse_existing
    from pov_prompts.data.manifest import read_manifest, write_manifest
    from pov_prompts.runs.adapt import apply_plan, plan_adaptation, with_labels
    from pov_prompts.runs.recordings import windows_of_recordings
    from pov_prompts.runs.workspace import job_in

    if out.resolve() == Path(run, subfolder or "").resolve():
        raise InputError(f"{run} is never changed by adapting. Choose another --out.")
    videos = recordings.named_videos(footage)
    if videos and view not in videos:
        raise InputError(f"--view {view!r} is not among the videos' names, {listed(videos)}.")
    if not videos and (offsets or fps):
        raise InputError("--offsets and --fps are for NAME=VIDEO. A manifest has columns for them.")
    if len(footage) > 1 and not (videos or settings.labels or settings.shots):
        raise InputError("A second manifest gives labels, so add --labels.")
    if save_manifest:
        refuse_existing(save_manifest, overwrite=overwrite)
    with job_in(out, overwrite, precision, workers, tracker, device) as job:
        loaded = options.load_run(run, revision, subfolder, cache)
        if videos:
            starts = recordings.parse_offsets(offsets)
            manifest = windows_of_recordings(loaded, videos, window=window, offsets=starts, fps=fps)
        else:
            manifest = reduce(with_labels, map(read_manifest, footage))
        made_with = job.made_with(
            [] if videos else list(map(Path, footage)),
            videos=videos and {name: video.name for name, video in videos.items()},
            window=window,
            offsets=offsets,
            fps=fps,
        )
        plan = plan_adaptation(loaded, manifest, view, settings, None if videos else window)
        rows = plan.rows + plan.teachers
        checkpoints = job.checkpoints(settings.job(), rows, loaded.model)
        result = apply_plan(loaded, plan, settings, job.runtime, checkpoints)
        loaded.settings[f"adapting {plan.view}"][MADE_WITH] = made_with
        job.runtime.say(str(result))
        job.save(loaded)
    if job.runtime.rank == 0:
        if save_manifest:
            write_manifest(save_manifest, rows, overwrite=overwrite)
        if as_json:
            options.print_json(loaded.metrics[f"adapting {plan.view}"])
