"""`evaluate`, `predict`, `export` and `push`: the commands that use a finished run."""

from pathlib import Path
from typing import Annotated

import typer

from pov_prompts.cli import options
from pov_prompts.cli.options import load_run, print_json

View = Annotated[
    str | None, typer.Option(help="A camera that the run knows; else the joint prompt.")
]
Int8 = Annotated[bool, typer.Option("--int8", help="Speed up wide models; some labels change.")]


def evaluate(
    run: options.RunName,
    manifest: options.ManifestPath,
    views: options.Views = None,
    skip_bad: options.SkipBad = False,
    as_json: options.AsJson = False,
    precision: options.Precision = "auto",
    int8: Int8 = False,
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

    rows, runtime = read_manifest(manifest), Runtime(precision, workers, int8=int8)
    rows = rows.select(split_names(views)) if views else rows
    scores = evaluate(load_run(run, revision, subfolder), rows, runtime, skip_bad=skip_bad).scores
    if runtime.rank == 0:
        (print_json if as_json else print_scores)(scores)


def predict(
    run: options.RunName,
    videos: Annotated[list[Path], typer.Argument(help="Videos, frame folders or manifests.")],
    view: View = None,
    top: Annotated[int, typer.Option(help="How many labels to give for each clip.", min=1)] = 5,
    as_json: options.AsJson = False,
    precision: options.Precision = "auto",
    int8: Int8 = False,
    workers: options.Workers = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Label clips. The rows of a manifest use their own views, unless --view is given."""
    from pov_prompts.data.manifest import Manifest, Row, read_manifest
    from pov_prompts.report.tables import print_predictions
    from pov_prompts.runs.evaluate import predict
    from pov_prompts.runs.rows import readable_rows, respelled
    from pov_prompts.training.runtime import Runtime

    loaded, runtime = load_run(run, revision, subfolder), Runtime(precision, workers, int8=int8)
    loaded.model.view_prompts.index(view)
    rows = []
    for path in videos:
        is_manifest = path.suffix.lower() in (".csv", ".tsv", ".txt")
        rows += read_manifest(path, require_view=False).rows if is_manifest else [Row(path)]
    rows = readable_rows(respelled(Manifest(videos[0], rows), loaded.model))
    results = predict(loaded, rows, runtime, view=view, top=top)
    if runtime.rank == 0:
        (print_json if as_json else print_predictions)(results)


def export(
    run: options.RunName,
    out: options.OutFile,
    view: View = None,
    overwrite: options.Overwrite = False,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Write one view as an ONNX model, from uint8 clips to logits, checked with onnxruntime."""
    from pov_prompts.runs.export import export_onnx

    export_onnx(load_run(run, revision, subfolder), out, view, overwrite=overwrite)
    typer.echo(f"Wrote {out}. In onnxruntime it gives the same logits as the run.")


def push(
    run: Annotated[Path, typer.Argument(help="A run or adapter folder.")],
    repo_id: Annotated[str, typer.Argument(help="Such as me/my-adapter.")],
    public: Annotated[bool, typer.Option("--public", help="Make a new repository public.")] = False,
    base: Annotated[
        str | None, typer.Option(help="A repository that already holds this run's backbone.")
    ] = None,
    scores: Annotated[
        Path | None, typer.Option(help="The output of evaluate --json, for the model card.")
    ] = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Upload a run's adapter to the Hugging Face Hub, with its backbone if that was trained."""
    from pov_prompts.adapters.publish import push_folder
    from pov_prompts.files import read_json

    if scores is not None:
        shown = read_json(scores)
    else:
        metrics = run / "metrics.json"
        shown = read_json(metrics).get("scores", {}) if metrics.is_file() else {}
    place = {"private": not public, "revision": revision, "subfolder": subfolder}
    typer.echo(push_folder(run, repo_id, scores=shown, base=base, **place))
