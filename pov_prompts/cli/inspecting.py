"""`detect`, `views` and `report`: finding out what is in footage, and what a run makes of it."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from pov_prompts.cli import options
from pov_prompts.files import new_file, refuse_existing
from pov_prompts.runs.settings import split_names


def detect(
    manifest: options.ManifestPath,
    out: options.OutFolder,
    model: Annotated[
        str, typer.Option(help="An OWL-ViT or OWLv2 detector: a repository or a folder.")
    ] = "google/owlvit-base-patch32",
    rate: Annotated[float, typer.Option(help="Frames to search in each second.")] = 4,
    min_score: Annotated[float, typer.Option(help="The least score of a hand.")] = 0.08,
    objects: Annotated[
        str, typer.Option(help="Things to ask for besides each row's noun, such as jar,knife.")
    ] = "",
    facing: Annotated[
        str, typer.Option(help="The views that face the actor, where left and right are swapped.")
    ] = "",
    overwrite: options.Overwrite = False,
) -> None:
    """Find hands and the handled object, and write box files, a manifest and a contact sheet."""
    listing, sheet, boxes = out / "manifest.csv", out / "contact-sheet.png", out / "boxes"
    # The manifest comes last, so a sheet beside box files is from a job that was cut short.
    refuse_existing(listing, *([] if boxes.is_dir() else [sheet]), overwrite=overwrite)

    from pov_prompts.data.manifest import read_manifest, write_manifest
    from pov_prompts.report.contact_sheet import write_contact_sheet
    from pov_prompts.report.tables import print_table
    from pov_prompts.runs.detect import detect, found_shares

    rows, searches = detect(
        read_manifest(manifest, require_view=False),
        boxes,
        model=model,
        rate=rate,
        min_score=min_score,
        objects=split_names(objects),
        facing=split_names(facing),
    )
    write_contact_sheet(sheet, searches, overwrite=True)
    write_manifest(listing, rows, overwrite=overwrite)
    shares = [[role, f"{share:.0%}"] for role, share in found_shares(searches).items()]
    notes = [f"Wrote {listing}. Look at {sheet} before you train on it."]
    print_table(["role", "frames with a box"], shares, notes)


def views(
    manifest: options.ManifestPath,
    out: options.OutFile,
    count: Annotated[
        int | None, typer.Option(help="How many cameras there are, if you know.", min=1)
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Group clips that have no view by camera, and write a manifest with a view column."""
    refuse_existing(out, overwrite=overwrite)

    from pov_prompts.data.grouping import group_by_camera
    from pov_prompts.data.manifest import read_manifest, write_manifest
    from pov_prompts.report.tables import print_table

    grouping = group_by_camera(read_manifest(manifest, require_view=False), count)
    write_manifest(out, grouping.rows, overwrite=overwrite)
    clips = Counter(row.view for row in grouping.rows)
    firsts = {row.view: row.video for row in reversed(grouping.rows)}
    notes = {
        "given": [],
        "events": ["The number of views is the number of videos in the largest event."],
        "pictures": ["The number of views is a guess from the pictures. Set it with --count."],
    }
    print_table(
        ["view", "clips", "first video"],
        ([view, f"{clips[view]:,}", str(firsts[view])] for view in grouping.views),
        [*notes[grouping.basis], f"Wrote {out}."],
    )


def report(
    run: options.RunName,
    manifest: options.ManifestPath,
    out: options.OutFile,
    views: options.Views = None,
    skip_bad: options.SkipBad = False,
    overwrite: options.Overwrite = False,
    precision: options.Precision = "auto",
    workers: options.Workers = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Write one HTML page of scores, gains per class, confusions, features and example clips."""
    refuse_existing(out, overwrite=overwrite)

    from pov_prompts.data.manifest import read_manifest
    from pov_prompts.report.page import render_page
    from pov_prompts.runs.evaluate import evaluate
    from pov_prompts.training.runtime import Runtime

    rows, runtime = read_manifest(manifest), Runtime(precision, workers)
    rows = rows.select(split_names(views)) if views else rows
    loaded = options.load_run(run, revision, subfolder)
    evaluation = evaluate(loaded, rows, runtime, skip_bad=skip_bad)
    if runtime.rank == 0:
        page = render_page(loaded, evaluation, Path(run).resolve().name, manifest)
        with new_file(out, overwrite=overwrite) as staged:
            staged.write_text(page, encoding="utf-8")
        typer.echo(f"Wrote {out}.")
