"""`evaluate`: scoring a run."""

from typing import Annotated

import typer

from pov_prompts.cli import options
from pov_prompts.cli.options import load_run, print_json
from pov_prompts.cli.recording_options import Window


def evaluate(
    run: options.RunName,
    manifest: options.ManifestPath,
    views: options.Views = None,
    against: Annotated[
        str | None, typer.Option(help="Another run, to compare with by a paired test.")
    ] = None,
    group_by: options.GroupBy = None,
    skip_bad: options.SkipBad = False,
    as_json: options.AsJson = False,
    window: Window = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    int8: options.Int8 = False,
    skip_still: options.SkipStill = False,
    workers: options.Workers = None,
    cache: options.Cache = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Score a run on labelled clips, for each camera and for all cameras fused.

    Example: pov-prompts evaluate run test.csv --views cam3,cam4

    Cameras that the run has not seen use the joint prompt. An added camera is also scored as it
    was before adapting.
    """
    from pov_prompts.data.manifest import read_manifest
    from pov_prompts.report.tables import print_scores
    from pov_prompts.runs.evaluate import evaluate
    from pov_prompts.runs.settings import split_names
    from pov_prompts.training.runtime import Runtime

    rows = read_manifest(manifest)
    runtime = Runtime(precision, workers, device=device, int8=int8, skip_still=skip_still)
    rows = rows.select(split_names(views)) if views else rows
    loaded = load_run(run, revision, subfolder, cache)
    other = load_run(against, cache=cache) if against else None
    scores = evaluate(
        loaded, rows, runtime, against=other, group_by=group_by, skip_bad=skip_bad, window=window
    ).scores
    for problem in scores["wrong_cameras"] if as_json else ():  # The table has them in its notes.
        runtime.say(problem)
    if runtime.rank == 0:
        (print_json if as_json else print_scores)(scores)
