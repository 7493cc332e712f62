"""Reporting a mistyped path at once, before a command spends seconds on importing torch."""

import functools
import inspect
from pathlib import Path
from typing import Any

import typer

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.hub import Source
from pov_prompts.cli.options import Command
from pov_prompts.cli.recording_options import named_videos

INPUT_OPTIONS = ("test", "against", "adapt_on")
"""The options that name something to read. Every argument that is a path does too."""

RUNS = ("run", "against")
FOOTAGE = ("videos", "footage")


def _check(name: str, value: Any, arguments: dict[str, Any]) -> None:
    if (
        isinstance(value, str) and name in RUNS and not Path(value).exists()
    ):  # It may be on the Hub.
        hub = {key: arguments.get(key) for key in ("revision", "subfolder") if name == "run"}
        Source(value, **hub).file("config.json")  # type: ignore[arg-type]
    values = value if isinstance(value, list) else [value]
    if name in FOOTAGE and all(isinstance(one, str) for one in values):
        values = list((named_videos(values) or {}).values()) or list(map(Path, values))
    for path in values:
        if isinstance(path, Path) and not path.exists():
            raise InputError(f"{path} does not exist.")


def _checked(command: Command) -> Command:
    inputs = [
        name
        for name, parameter in inspect.signature(command).parameters.items()
        for detail in getattr(parameter.annotation, "__metadata__", ())
        if name in INPUT_OPTIONS or isinstance(detail, typer.models.ArgumentInfo)
    ]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        for name in inputs:
            _check(name, arguments[name], arguments)
        command(**arguments)

    return run


def check_paths_first(app: typer.Typer | None) -> None:
    """Make every command of `app`, and of its groups, start by looking for its inputs."""
    assert app is not None
    for command in app.registered_commands:
        command.callback = command.callback and _checked(command.callback)
    for group in app.registered_groups:
        check_paths_first(group.typer_instance)
