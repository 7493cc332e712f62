"""`suggest`: the clips that are most worth labelling."""

from typing import Annotated

import typer

from pov_prompts._utils.files import refuse_existing
from pov_prompts.cli import options
from pov_prompts.cli.recording_options import Window


def suggest(
    run: options.RunName,
    manifest: options.ManifestPath,
    view: Annotated[str, typer.Option(help="The new camera, as the manifest names it.")],
    out: options.OutFile,
    count: Annotated[
        int, typer.Option(help="How many clips you are willing to label.", min=1)
    ] = 24,
    overwrite: options.Overwrite = False,
    window: Window = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    workers: options.Workers = None,
    cache: options.Cache = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Choose the new camera's clips that are most worth labelling, and write them as a manifest.

    Example: pov-prompts suggest run new.csv --view wrist --count 24 --out to-label.csv
    """
    refuse_existing(out, overwrite=overwrite)

    from pov_prompts.data.manifest import read_manifest, write_manifest
    from pov_prompts.runs.adapt import suggest
    from pov_prompts.runs.answers import with_clip_column
    from pov_prompts.training.runtime import Runtime

    runtime, loaded = (
        Runtime(precision, workers, device=device),
        options.load_run(run, revision, subfolder, cache),
    )
    rows = suggest(loaded, read_manifest(manifest), view, count, runtime, window)
    if runtime.rank == 0:
        write_manifest(out, map(with_clip_column, rows), columns=("label",), overwrite=overwrite)
    runtime.say(
        f"Wrote {len(rows):,} clips to {out}. Fill in its 'label' column, then run: pov-prompts "
        f"adapt {run} {manifest} {out} --view {view} --labels --out adapted"
    )
