"""`export`: a run as an ONNX model."""

import typer

from pov_prompts.cli import options
from pov_prompts.cli.options import load_run


def export(
    run: options.RunName,
    out: options.OutFile,
    view: options.View = None,
    overwrite: options.Overwrite = False,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Write one view as an ONNX model, from uint8 clips to logits, checked with onnxruntime.

    Example: pov-prompts export run --view side --out side.onnx
    """
    from pov_prompts.model.export import export_onnx

    export_onnx(load_run(run, revision, subfolder).model, out, view, overwrite=overwrite)
    typer.echo(f"Wrote {out}. In onnxruntime it gives the same logits as the run.")
