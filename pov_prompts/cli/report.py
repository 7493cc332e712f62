"""`report`: an evaluation as a page."""

from pathlib import Path

import typer

from pov_prompts._utils.files import new_file, refuse_existing
from pov_prompts.cli import options
from pov_prompts.runs.settings import split_names


def report(
    run: options.RunName,
    manifest: options.ManifestPath,
    out: options.OutFile,
    views: options.Views = None,
    group_by: options.GroupBy = None,
    skip_bad: options.SkipBad = False,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    workers: options.Workers = None,
    cache: options.Cache = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Write one HTML page of scores, gains per class, confusions, features and example clips.

    Example: pov-prompts report adapted test.csv --out report.html
    """
    refuse_existing(out, overwrite=overwrite)

    from pov_prompts.data.manifest import read_manifest
    from pov_prompts.report.page import render_page
    from pov_prompts.runs.evaluate import evaluate
    from pov_prompts.training.runtime import Runtime

    rows, runtime = read_manifest(manifest), Runtime(precision, workers, device=device)
    rows = rows.select(split_names(views)) if views else rows
    loaded = options.load_run(run, revision, subfolder, cache)
    evaluation = evaluate(loaded, rows, runtime, group_by=group_by, skip_bad=skip_bad)
    if runtime.rank == 0:
        page = render_page(loaded, evaluation, Path(run).resolve().name, manifest)
        with new_file(out, overwrite=overwrite) as staged:
            staged.write_text(page, encoding="utf-8")
        typer.echo(f"Wrote {out}.")
