"""The list of commands."""

import inspect
import io
import re
import sys
from typing import Annotated

import typer

from pov_prompts._utils.versions import PACKAGE, version_of
from pov_prompts.cli import temporal
from pov_prompts.cli.adapt import adapt
from pov_prompts.cli.check import check
from pov_prompts.cli.compare import compare
from pov_prompts.cli.demo import demo
from pov_prompts.cli.detect import detect
from pov_prompts.cli.evaluate import evaluate
from pov_prompts.cli.export import export
from pov_prompts.cli.features import features
from pov_prompts.cli.import_ import importer
from pov_prompts.cli.options import Command
from pov_prompts.cli.paths import check_paths_first
from pov_prompts.cli.predict import predict
from pov_prompts.cli.push import push
from pov_prompts.cli.report import report
from pov_prompts.cli.split import split
from pov_prompts.cli.steps import steps
from pov_prompts.cli.suggest import suggest
from pov_prompts.cli.sync import sync
from pov_prompts.cli.train import train
from pov_prompts.cli.views import views
from pov_prompts.cli.watch import watch

app = typer.Typer(
    help="Make a video transformer work from cameras that it was never trained on.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"{PACKAGE} {version_of(PACKAGE) or '(not installed)'}")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe's encoding may not hold every label.
        sys.stdout.reconfigure(errors="backslashreplace")


PANELS: dict[str, list[Command]] = {
    "Train a model and add a camera": [demo, train, adapt, suggest, predict, watch],
    "Prepare footage": [sync, check, split, views, detect],
    "Measure": [evaluate, report, compare],
    "Share": [export, push],
    "Long videos": [features, steps],
}
for panel, commands in PANELS.items():
    for command in commands:
        # Typer keeps a docstring's line breaks, which are ragged in a narrower terminal.
        text = re.sub(r"(?<=[^\n\\])\n(?!\n|\s*pov-prompts)", " ", inspect.getdoc(command) or "")
        app.command(help=text, rich_help_panel=panel)(command)
app.add_typer(importer, name="import", rich_help_panel="Prepare footage")
app.add_typer(temporal.app, name="temporal", rich_help_panel="Long videos")
check_paths_first(app)
