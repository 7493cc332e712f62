"""`train`: from a manifest to a run."""

from pathlib import Path
from typing import Annotated

import typer

from pov_prompts.cli import options
from pov_prompts.cli.options import with_settings
from pov_prompts.runs.settings import MADE_WITH, TrainSettings


@with_settings(TrainSettings)
def train(
    manifest: options.ManifestPath,
    out: options.OutFolder,
    settings: TrainSettings,
    test: Annotated[
        Path | None, typer.Option(help="Score the finished run on this manifest.")
    ] = None,
    val: Annotated[
        Path | None,
        typer.Option(
            help="Held-out clips of known actions, to set each camera's threshold for 'none of "
            "these'. The default recipe needs none."
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    tracker: options.Tracker = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    workers: options.Workers = None,
    cache: options.Cache = None,
) -> None:
    """Train a model on labelled clips. If it is stopped, the same command goes on from there.

    Example: pov-prompts train train.csv --out run
    """
    from pov_prompts.data.manifest import read_manifest
    from pov_prompts.report.tables import print_scores
    from pov_prompts.runs.evaluate import evaluate
    from pov_prompts.runs.rows import labelled, readable_rows
    from pov_prompts.runs.train import source_rows, threshold_rows, train
    from pov_prompts.runs.workspace import job_in
    from pov_prompts.training.calibration import set_threshold

    with job_in(out, overwrite, precision, workers, tracker, device) as job:
        source = source_rows(read_manifest(manifest), settings)
        made_with = job.made_with([manifest])
        held_out = read_manifest(test) if test else None
        if held_out:
            readable_rows(labelled(held_out))
        known = threshold_rows(read_manifest(val), source) if val else {}
        run = train(
            source,
            settings,
            job.runtime,
            job.checkpoints(settings.job(), source.rows, settings.backbone_name),
            cache,
        )
        for view, rows in known.items():
            set_threshold(run.model, run.inputs(rows), view, precision=job.runtime.precision)
        run.settings["train"][MADE_WITH] = made_with
        if held_out:
            run.metrics["scores"] = evaluate(run, held_out, job.runtime).scores
        job.save(run)
    if held_out and job.runtime.rank == 0:
        print_scores(run.metrics["scores"])
