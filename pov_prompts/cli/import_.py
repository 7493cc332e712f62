"""`import`: a manifest from a published data set or sorted folders."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import refuse_existing
from pov_prompts.cli.check import print_summary
from pov_prompts.cli.options import OutFile, Overwrite, Revision, Views
from pov_prompts.runs.settings import split_names

if TYPE_CHECKING:
    from pov_prompts.data.manifest import Row

importer = typer.Typer(
    help="Write a manifest for sorted folders or a published data set.\n\n"
    "Example: pov-prompts import folders footage --out train.csv",
    no_args_is_help=True,
)

Annotations = Annotated[Path, typer.Argument(help="One split's annotation file.")]
Root = Annotated[
    Path,
    typer.Option(help="The folder that holds the footage.", file_okay=False, resolve_path=True),
]


@importer.command()
def folders(
    root: Annotated[Path, typer.Argument(help="The folder to search.", resolve_path=True)],
    out: OutFile,
    pattern: Annotated[
        str,
        typer.Option(
            help="Where clips lie in the folder. It may hold {view}, {label}, {verb}, {noun}, "
            "{event}, {recording}, names of your own, and * for text to ignore."
        ),
    ] = "{view}/{label}/{clip}",
    synchronized: Annotated[
        bool,
        typer.Option(
            "--synchronized",
            help="Clips that differ only in their view show the same moment. {event} says so too.",
        ),
    ] = False,
    views: Views = None,
    overwrite: Overwrite = False,
) -> None:
    """Your own videos or frame folders, labelled by their paths.

    Example: pov-prompts import folders footage --pattern "{label}/{event}_{view}.mp4" --out all.csv
    """
    from pov_prompts.data.importers.folders import read_folders

    rows = read_folders(root, pattern, synchronized=synchronized, views=split_names(views or ""))
    _write(rows, root, out, views, overwrite)


@importer.command()
def lerobot(
    source: Annotated[
        str, typer.Argument(help="The folder that holds meta/, or a data set's name on the Hub.")
    ],
    out: OutFile,
    views: Views = None,
    episodes: Annotated[
        int | None,
        typer.Option(
            help="Keep only this many episodes, from the first.", min=1, show_default="all"
        ),
    ] = None,
    subtasks: Annotated[
        bool,
        typer.Option(help="Write a row for each subtask, if the data set labels them."),
    ] = True,
    revision: Revision = None,
    overwrite: Overwrite = False,
) -> None:
    """A LeRobot data set: cameras become views, and tasks or subtasks become labels.

    Example: pov-prompts import lerobot my-data-set --out clips.csv
    """
    from pov_prompts.data.importers.lerobot import read_lerobot

    refuse_existing(out, overwrite=overwrite)  # Before any download.
    rows = read_lerobot(
        source,
        views=split_names(views or ""),
        episodes=episodes,
        subtasks=subtasks,
        revision=revision,
    )
    _write(rows, Path(source), out, None, overwrite)


@importer.command()
def egoexo4d(
    annotations: Annotations,
    root: Root,
    out: OutFile,
    benchmark: Annotated[
        bool,
        typer.Option("--benchmark", help="Keep only the keysteps of the recognition benchmark."),
    ] = False,
    views: Views = None,
    overwrite: Overwrite = False,
) -> None:
    """Ego-Exo4D's keysteps. --root holds takes.json and takes/.

    Example: pov-prompts import egoexo4d keystep_train.json --root egoexo --out train.csv
    """
    from pov_prompts.data.importers.egoexo4d import read_egoexo4d

    rows = read_egoexo4d(annotations, root, benchmark=benchmark)
    _write(rows, annotations, out, views, overwrite)


def _add_importer(name: str, module: str, summary: str, example: str) -> None:
    """Add a command for a `read_NAME(annotations, root)` that has no options of its own."""
    word = name.replace("_", "-")
    text = f"{summary}\n\nExample: pov-prompts import {word} {example} --root data --out train.csv"

    @importer.command(word, help=text)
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
    "annotations/train.csv",
)
_add_importer("h2o", "h2o", "H2O's action lists. --root holds subject1.", "action_train.txt")
_add_importer("pov_h2o", "h2o", "The POV authors' H2O lists. --root holds subject1.", "train.txt")
_add_importer(
    "epic_kitchens", "epic_kitchens", "EPIC-KITCHENS-100. --root holds P01.", "EPIC_100_train.csv"
)


@importer.command()
def pov_assembly101(
    annotations: Annotations,
    root: Root,
    out: OutFile,
    actions: Annotated[
        Path | None,
        typer.Option(help="The file of action names.", show_default="beside or above the list"),
    ] = None,
    views: Views = None,
    overwrite: Overwrite = False,
) -> None:
    """The POV authors' Assembly101 lists. --root holds a folder for each recording.

    Example: pov-prompts import pov-assembly101 test.txt --root data --out test.csv
    """
    from pov_prompts.data.importers.assembly101 import read_pov_assembly101

    _write(read_pov_assembly101(annotations, root, actions), annotations, out, views, overwrite)


@importer.command()
def charades_ego(
    annotations: Annotations,
    root: Root,
    out: OutFile,
    classes: Annotated[
        Path | None,
        typer.Option(help="A file of 'c000 name' lines. Without it, the codes are the labels."),
    ] = None,
    views: Views = None,
    overwrite: Overwrite = False,
) -> None:
    """Charades-Ego. --root holds the videos.

    Example: pov-prompts import charades-ego CharadesEgo_v0_train.csv --root data --out train.csv
    """
    from pov_prompts.data.importers.charades_ego import read_charades_ego

    _write(read_charades_ego(annotations, root, classes), annotations, out, views, overwrite)


@importer.command("100doh")
def detections(
    table: Annotated[Path, typer.Argument(help="One video's detections, as CSV.")],
    out: OutFile,
    fps: Annotated[float, typer.Option(help="The rate at which the table's frames count.")],
    width: Annotated[int, typer.Option(help="The width of the detector's pictures.", min=1)],
    height: Annotated[int, typer.Option(help="The height of the detector's pictures.", min=1)],
    first_frame: Annotated[int, typer.Option(help="The number of the video's first frame.")] = 0,
    min_score: Annotated[float, typer.Option(help="Drop detections below this score.")] = 0.5,
    overwrite: Overwrite = False,
) -> None:
    """The 100DOH detector's hands and objects, as a box file.

    Example: pov-prompts import 100doh found.csv --fps 30 --width 320 --height 240 --out boxes.json
    """
    from pov_prompts.data.boxes import write_boxes
    from pov_prompts.data.importers.detections import read_100doh

    boxes = read_100doh(table, fps, (height, width), first_frame=first_frame, min_score=min_score)
    write_boxes(out, boxes, overwrite=overwrite)
    typer.echo(f"Wrote the boxes of {len(boxes.frames):,} frames to {out}.")


def _write(rows: list[Row], source: Path, out: Path, views: str | None, overwrite: bool) -> None:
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
            "Check the folder, or keep only the cameras that you have with --views."
        )
