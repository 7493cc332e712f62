"""The list of commands."""

import io
import sys

import typer

from pov_prompts.cli import comparing, data, inspecting, temporal, training, using

app = typer.Typer(
    help="Make a video transformer work from cameras that it was never trained on.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _start() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe's encoding may not hold every label.
        sys.stdout.reconfigure(errors="backslashreplace")


for command in (
    training.demo,
    data.check,
    inspecting.views,
    inspecting.detect,
    training.train,
    training.adapt,
    using.evaluate,
    inspecting.report,
    using.predict,
    comparing.compare,
    using.export,
    using.push,
):
    app.command()(command)
app.add_typer(data.importer, name="import")
app.command()(temporal.features)
app.command()(temporal.steps)
app.add_typer(temporal.app, name="temporal")
