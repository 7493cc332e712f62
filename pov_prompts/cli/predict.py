"""`predict`: labelling new footage."""

from pathlib import Path
from typing import Annotated

import typer

from pov_prompts.cli import options
from pov_prompts.cli.options import load_run, print_json


def predict(
    run: options.RunName,
    videos: Annotated[list[Path], typer.Argument(help="Videos, frame folders or manifests.")],
    view: options.View = None,
    top: Annotated[int, typer.Option(help="How many labels to give for each clip.", min=1)] = 5,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    int8: options.Int8 = False,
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

    loaded, runtime = (
        load_run(run, revision, subfolder),
        Runtime(precision, workers, device=device, int8=int8),
    )
    loaded.model.view_prompts.index(view)
    rows = []
    for path in videos:
        is_manifest = path.suffix.lower() in (".csv", ".tsv", ".txt")
        rows += read_manifest(path, require_view=False).rows if is_manifest else [Row(path)]
    rows = readable_rows(respelled(Manifest(videos[0], rows), loaded.model))
    results = predict(loaded, rows, runtime, view=view, top=top)
    if runtime.rank == 0:
        (print_json if as_json else print_predictions)(results)
