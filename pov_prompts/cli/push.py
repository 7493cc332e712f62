"""`push`: sharing a run on the Hub."""

from pathlib import Path
from typing import Annotated

import typer

_PLACE = "Where in the repository"


def push(
    run: Annotated[Path, typer.Argument(help="A run or adapter folder.")],
    repo_id: Annotated[str, typer.Argument(help="The repository, such as me/my-adapter.")],
    public: Annotated[
        bool,
        typer.Option("--public", help="Make a new repository public. By default it is private."),
    ] = False,
    scores: Annotated[
        Path | None,
        typer.Option(
            help="A file of what evaluate --json printed, for the model card. By default the card "
            "shows any scores that the run holds."
        ),
    ] = None,
    base: Annotated[
        str | None,
        typer.Option(
            help="A repository that already holds this run's backbone. By default a trained "
            "backbone is uploaded too."
        ),
    ] = None,
    revision: Annotated[
        str | None,
        typer.Option(
            help="A branch, which is made if need be, or a pull request such as refs/pr/5. By "
            "default it is main.",
            rich_help_panel=_PLACE,
        ),
    ] = None,
    subfolder: Annotated[
        str | None,
        typer.Option(help="A folder for the files. By default, the top.", rich_help_panel=_PLACE),
    ] = None,
) -> None:
    """Upload a run's adapter to the Hugging Face Hub, with its backbone if that was trained.

    Example: pov-prompts push run me/my-adapter --public
    """
    from pov_prompts._utils.files import read_json
    from pov_prompts.adapters.publish import push_folder

    if scores is not None:
        shown = read_json(scores)
    else:
        metrics = run / "metrics.json"
        shown = read_json(metrics).get("scores", {}) if metrics.is_file() else {}
    place = {"private": not public, "revision": revision, "subfolder": subfolder}
    typer.echo(push_folder(run, repo_id, scores=shown, base=base, **place))
