"""Options that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pov_prompts.runs.settings import Settings, kind_of, recipe_names

if TYPE_CHECKING:
    from pov_prompts.runs.run import Run

Command = Callable[..., None]

HARDWARE, HUB, SETTINGS = "Hardware", "Runs on the Hub", "More settings"


def _option(text: str, panel: str | None = None, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **details)


ManifestPath = Annotated[
    Path, typer.Argument(help="A manifest: a CSV file with a row for each clip.")
]
RunName = Annotated[
    str, typer.Argument(help="A folder that train or adapt wrote, or a repository on the Hub.")
]
OutFolder = Annotated[Path, _option("The folder to write the result in.", file_okay=False)]
OutFile = Annotated[Path, _option("The file to write the result to.", dir_okay=False)]
Overwrite = Annotated[
    bool, _option("Replace an earlier result, which is otherwise kept.", None, "--overwrite")
]
AsJson = Annotated[bool, _option("Print one JSON document in place of a table.", None, "--json")]
Views = Annotated[
    str | None, _option("Use only these cameras, such as cam0,cam1.", show_default="all cameras")
]
View = Annotated[
    str | None,
    _option(
        "The camera that took the footage, by the name that the run knows it under.",
        show_default="an unseen camera",
    ),
]
GroupBy = Annotated[
    str | None,
    _option(
        "The column whose groups the intervals resample, such as person.",
        show_default="recording, or else event",
    ),
]
SkipBad = Annotated[
    bool, _option("Leave out rows that cannot be read, instead of stopping.", None, "--skip-bad")
]
Revision = Annotated[
    str | None, _option("The branch, tag or commit to use.", HUB, show_default="main")
]
Subfolder = Annotated[
    str | None, _option("The run's folder inside the repository.", HUB, show_default="its top")
]
Device = Annotated[
    str, _option("Where to run the model: cpu, mps, cuda or cuda:1. auto prefers a GPU.", HARDWARE)
]
Precision = Annotated[
    str,
    _option(
        "The type to compute in: float32, bfloat16 or float16. auto takes 16 bits where the "
        "hardware has them.",
        HARDWARE,
    ),
]
Int8 = Annotated[
    bool,
    _option(
        "Run in eight bits, which is faster on a CPU without bfloat16. It changes a few labels.",
        HARDWARE,
        "--int8",
    ),
]
SkipStill = Annotated[
    bool,
    _option(
        "Reuse the tokens of patches that have not changed, which is faster for a fixed camera. "
        "It costs a point or two of accuracy.",
        HARDWARE,
        "--skip-still",
    ),
]
Workers = Annotated[
    int | None,
    _option(
        "How many extra processes decode clips.",
        HARDWARE,
        min=0,
        show_default="up to 4 with a GPU, else 0",
    ),
]
Cache = Annotated[
    Path | None,
    _option(
        "Keep each clip's features in this folder, so that later commands need not compute them.",
        HARDWARE,
        file_okay=False,
        show_default="no cache",
    ),
]
Tracker = Annotated[
    str | None,
    _option(
        "Log the losses to tensorboard, wandb or another of accelerate's trackers.",
        SETTINGS,
        show_default="no log",
    ),
]


def _flag(item: Field) -> Any:
    """It is None unless given, so that a file's value can stand. The help has the real default."""
    choices, default = item.metadata["choices"], item.default
    shown = ("off", "on")[default] if isinstance(default, bool) else str(default)
    option = _option(
        item.metadata["help"],
        None if item.metadata.get("common") else SETTINGS,
        metavar="|".join(choices) if 0 < len(choices) < 4 else None,
        show_default=default is not None and shown,
    )
    return Annotated[kind_of(item.type) | None, option]


def with_settings(
    kind: type[Settings], *, leave_out: tuple[str, ...] = ()
) -> Callable[[Command], Command]:
    """Give a command a flag for each field of `kind`, and `--settings` for a file of them.

    The command receives them all as its `settings` argument, and the file as any `source`. Fields
    marked as common are shown among the command's own options, and the rest in a panel below.
    """
    items = [item for item in fields(kind) if item.name not in leave_out]
    source_help = (
        "Read settings from a TOML file, a run's settings.json, or a recipe: "
        f"{', '.join(recipe_names())}. Flags override them."
    )
    annotations: dict[str, Any] = {item.name: _flag(item) for item in items}
    annotations["settings"] = Annotated[str | None, _option(source_help, SETTINGS)]

    def decorate(command: Command) -> Command:
        parameters = inspect.signature(command).parameters

        @functools.wraps(command)
        def run(*, settings: str | None, **arguments: Any) -> None:
            flags = {item.name: arguments.pop(item.name) for item in items}
            given = {name: value for name, value in flags.items() if value is not None}
            if "source" in parameters:
                arguments["source"] = settings
            view = arguments.get("view")
            for name, value in kind.recorded_options(settings, view).items():
                if name in arguments and arguments[name] in (None, "auto"):
                    arguments[name] = value
            command(settings=kind.load(settings, given, view), **arguments)

        own = [p for p in parameters.values() if p.name not in ("settings", "source")]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
            for name, hint in annotations.items()
        ]
        run.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in own + added}
        return run

    return decorate


def load_run(
    name: str, revision: str | None = None, subfolder: str | None = None, cache: Path | None = None
) -> Run:
    from pov_prompts.runs.run import Run

    run = Run.load(name, revision=revision, subfolder=subfolder)
    run.model.cache_features(cache)
    return run


def print_json(document: object) -> None:
    typer.echo(json.dumps(document, indent=1))
