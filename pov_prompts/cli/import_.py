"""`import`: a manifest from a published data set or sorted folders."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pov_prompts._utils.errors import InputError
from pov_prompts.cli.check import print_summary
from pov_prompts.cli.options import OutFile, Overwrite, Views
from pov_prompts.runs.settings import split_names

if TYPE_CHECKING:
    from pov_prompts.data.manifest import Row

importer = typer.Typer(
    help="Turn a published data set's annotations, or sorted folders, into a manifest.",
    no_args_is_help=True,
)

Annotations = Annotated[Path, typer.Argument(help="One split's annotation file.")]
Root = Annotated[
    Path, typer.Option(help="The folder of videos or frames.", file_okay=False, resolve_path=True)
]


def _add_importer(name: str, module: str, summary: str) -> None:
    """Add a command for a `read_NAME(annotations, root)` that has no options of its own."""

    @importer.command(name.replace("_", "-"), help=summary)
    def command(
        annotations: Annotations,
        root: Root,
        out: OutFile,
        views: Views = None,
        overwrite: Overwrite = False,
    ) -> None:
        read = getattr(import_module(f"pov_prompts.data.importers.{module}"), f"read_{name}")
        _write(read(annotations, root), annotations, out, views, overwrite)


_add_importer(
    "assembly101",
    "assembly101",
    "Assembly101's fine-grained actions. --root holds a folder for each recording.",
)
_add_importer("h2o", "h2o", "H2O's action lists. --root holds subject1.")
_add_importer("pov_h2o", "h2o", "The POV authors' H2O lists. --root holds subject1.")
_add_importer("epic_kitchens", "epic_kitchens", "EPIC-KITCHENS-100. --root holds P01.")


@importer.command()
def pov_assembly101(
    annotations: Annotations,
    root: Root,
    out: OutFile,
    actions: Annotated[
        Path | None,
        typer.Option(help="The file of action names, if it is not beside or above the list."),
    ] = None,
    views: Views = None,
    overwrite: Overwrite = False,
) -> None:
    """The POV authors' Assembly101 lists. --root holds a folder for each recording."""
    from pov_prompts.data.importers.assembly101 import read_pov_assembly101

    _write(read_pov_assembly101(annotations, root, actions), annotations, out, views, overwrite)


@importer.command()
def charades_ego(
    annotations: Annotations,
    root: Root,
    out: OutFile,
    classes: Annotated[Path | None, typer.Option(help="A file of 'c000 name' lines.")] = None,
    views: Views = None,
    overwrite: Overwrite = False,
) -> None:
    """Charades-Ego. --root holds the videos."""
    from pov_prompts.data.importers.charades_ego import read_charades_ego

    _write(read_charades_ego(annotations, root, classes), annotations, out, views, overwrite)


@importer.command()
def folders(
    root: Annotated[Path, typer.Argument(help="The folder of views.", resolve_path=True)],
    out: OutFile,
    synchronized: Annotated[
        bool, typer.Option("--synchronized", help="Clips of one label and name are one event.")
    ] = False,
    views: Views = None,
    overwrite: Overwrite = False,
) -> None:
    """Videos or frame folders sorted as view/label/clip."""
    from pov_prompts.data.importers.folders import read_folders

    _write(read_folders(root, synchronized=synchronized), root, out, views, overwrite)


@importer.command("100doh")
def detections(
    table: Annotated[Path, typer.Argument(help="One video's detections, as CSV.")],
    out: OutFile,
    fps: Annotated[float, typer.Option(help="The rate at which the table's frames count.")],
    width: Annotated[int, typer.Option(help="Of the pictures that the detector saw.", min=1)],
    height: Annotated[int, typer.Option(help="Of the pictures that the detector saw.", min=1)],
    first_frame: Annotated[int, typer.Option(help="The number of the video's first frame.")] = 0,
    min_score: Annotated[float, typer.Option(help="Drop detections below this score.")] = 0.5,
    overwrite: Overwrite = False,
) -> None:
    """The 100DOH detector's hands and objects, as a box file."""
    from pov_prompts.data.boxes import write_boxes
    from pov_prompts.data.importers.detections import read_100doh

    boxes = read_100doh(table, fps, (height, width), first_frame=first_frame, min_score=min_score)
    write_boxes(out, boxes, overwrite=overwrite)
    typer.echo(f"Wrote the boxes of {len(boxes.frames):,} frames to {out}.")


def _write(rows: "list[Row]", source: Path, out: Path, views: str | None, overwrite: bool) -> None:
    from pov_prompts._utils.progress import say
    from pov_prompts.data.manifest import Manifest, write_manifest

    if not rows:
        raise InputError(f"{source} lists no clips.")
    if views:
        rows = Manifest(source, rows).select(split_names(views)).rows
    write_manifest(out, rows, overwrite=overwrite)
    print_summary(Manifest(out, rows))
    videos = dict.fromkeys(row.video for row in rows)
    if missing := [video for video in videos if not video.exists()]:
        say(
            f"{len(missing):,} of its {len(videos):,} videos are missing, such as {missing[0]}. "
            "Check --root, or keep only the cameras that you have with --views."
        )
