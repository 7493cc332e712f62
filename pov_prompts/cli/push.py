"""`push`: sharing a run on the Hub."""

from pathlib import Path
from typing import Annotated

import typer

from pov_prompts.cli import options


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
    from pov_prompts._utils.files import read_json
    from pov_prompts.adapters.publish import push_folder

    if scores is not None:
        shown = read_json(scores)
    else:
        metrics = run / "metrics.json"
        shown = read_json(metrics).get("scores", {}) if metrics.is_file() else {}
    place = {"private": not public, "revision": revision, "subfolder": subfolder}
    typer.echo(push_folder(run, repo_id, scores=shown, base=base, **place))
