"""The list of commands."""

import typer

from pov_prompts.cli import data

app = typer.Typer(
    help="Make a video transformer work from cameras that it was never trained on.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(data.check)
app.add_typer(data.importer, name="import")
