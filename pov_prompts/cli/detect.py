"""`detect`: boxes of hands and objects."""

from typing import Annotated

import typer

from pov_prompts._utils.files import refuse_existing
from pov_prompts.cli import options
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
