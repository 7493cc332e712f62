"""`evaluate`: scoring a run."""

from pov_prompts.cli import options
from pov_prompts.cli.options import load_run, print_json


def evaluate(
    run: options.RunName,
    manifest: options.ManifestPath,
    views: options.Views = None,
    skip_bad: options.SkipBad = False,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    int8: options.Int8 = False,
    workers: options.Workers = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Score a run per view, per clip and fused, beside its backbone with no prompts."""
    from pov_prompts.data.manifest import read_manifest
    from pov_prompts.report.tables import print_scores
    from pov_prompts.runs.evaluate import evaluate
    from pov_prompts.runs.settings import split_names
    from pov_prompts.training.runtime import Runtime

    rows, runtime = read_manifest(manifest), Runtime(precision, workers, device=device, int8=int8)
    rows = rows.select(split_names(views)) if views else rows
    scores = evaluate(load_run(run, revision, subfolder), rows, runtime, skip_bad=skip_bad).scores
    if runtime.rank == 0:
        (print_json if as_json else print_scores)(scores)
