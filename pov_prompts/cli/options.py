"""Options that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pov_prompts.runs.settings import Settings, kind_of, recipe_names

if TYPE_CHECKING:
    from pov_prompts.runs.run import Run

Command = Callable[..., None]

ManifestPath = Annotated[Path, typer.Argument(help="A manifest: a CSV file with a row per clip.")]
RunName = Annotated[str, typer.Argument(help="A run folder, or a repository on the Hub.")]
OutFolder = Annotated[Path, typer.Option(help="The folder to write.", file_okay=False)]
OutFile = Annotated[Path, typer.Option(help="The file to write.", dir_okay=False)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Views = Annotated[str | None, typer.Option(help="Keep only these cameras, such as cam0,cam1.")]
View = Annotated[
    str | None, typer.Option(help="A camera that the run knows; else the joint prompt.")
]
Int8 = Annotated[bool, typer.Option("--int8", help="Speed up wide models; some labels change.")]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Leave out unreadable rows.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")]
Subfolder = Annotated[str | None, typer.Option(help="A folder inside the repository.")]
Precision = Annotated[str, typer.Option(help="auto, float32 or bfloat16.")]
Device = Annotated[
    str, typer.Option(help="Where to run the model: auto, cpu, mps, cuda or cuda:1.")
]
Workers = Annotated[int | None, typer.Option(help="Processes that load clips.", min=0)]
Tracker = Annotated[
    str | None, typer.Option(help="Log to tensorboard, wandb or another of accelerate's trackers.")
]


def with_settings(
    kind: type[Settings], *, leave_out: tuple[str, ...] = ()
) -> Callable[[Command], Command]:
    """Give a command a flag for each field of `kind`, and `--settings` for a file of them.

    The command receives them all as its `settings` argument, and the file as any `source`.
    """
    items = [item for item in fields(kind) if item.name not in leave_out]
    source_help = f"A TOML file of settings, or a recipe: {', '.join(recipe_names())}."
    annotations: dict[str, Any] = {
        "settings": Annotated[str | None, typer.Option(help=source_help)]
    }
    for item in items:
        choices = item.metadata["choices"]
        option = typer.Option(
            help=item.metadata["help"],
            metavar="|".join(choices) if 0 < len(choices) < 4 else None,
            show_default=item.default is not None and str(item.default),
            rich_help_panel="Settings",
        )
        annotations[item.name] = Annotated[kind_of(item.type) | None, option]

    def decorate(command: Command) -> Command:
        parameters = inspect.signature(command).parameters

        @functools.wraps(command)
        def run(*, settings: str | None, **arguments: Any) -> None:
            flags = {item.name: arguments.pop(item.name) for item in items}
            given = {name: value for name, value in flags.items() if value is not None}
            if "source" in parameters:
                arguments["source"] = settings
            command(settings=kind.load(settings, given), **arguments)

        own = [p for p in parameters.values() if p.name not in ("settings", "source")]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
            for name, hint in annotations.items()
        ]
        run.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in own + added}
        return run

    return decorate


def load_run(name: str, revision: str | None = None, subfolder: str | None = None) -> "Run":
    from pov_prompts.runs.run import Run

    return Run.load(name, revision=revision, subfolder=subfolder)


def print_json(document: object) -> None:
    typer.echo(json.dumps(document, indent=1))
