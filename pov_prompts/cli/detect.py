"""`detect`: boxes of hands and objects."""

from typing import Annotated

import typer

from pov_prompts._utils.files import refuse_existing
from pov_prompts.cli import options
from pov_prompts.runs.settings import split_names

_PANEL = "Detector"


def detect(
    manifest: options.ManifestPath,
    out: options.OutFolder,
    facing: Annotated[
        str,
        typer.Option(
            help="The cameras that face the actor, so that the left hand is on the right.",
            show_default="none",
        ),
    ] = "",
    objects: Annotated[
        str, typer.Option(help="Things to look for besides each row's noun, such as jar,knife.")
    ] = "",
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    model: Annotated[
        str,
        typer.Option(
            help="An OWL-ViT or OWLv2 detector, on the Hub or in a folder.", rich_help_panel=_PANEL
        ),
    ] = "google/owlvit-base-patch32",
    rate: Annotated[
        float,
        typer.Option(help="How many frames to search in each second.", rich_help_panel=_PANEL),
    ] = 4,
    min_score: Annotated[
        float,
        typer.Option(help="Drop hands below this score, from 0 to 1.", rich_help_panel=_PANEL),
    ] = 0.08,
) -> None:
    """Find hands and the handled object, and write box files, a manifest and a contact sheet.

    Example: pov-prompts detect train.csv --facing front --out found
    """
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
        device=device,
    )
    write_contact_sheet(sheet, searches, overwrite=True)
    write_manifest(listing, rows, overwrite=overwrite)
    shares = [[role, f"{share:.0%}"] for role, share in found_shares(searches).items()]
    notes = [f"Wrote {listing}. Look at {sheet} before you train on it."]
    print_table(["role", "frames with a box"], shares, notes)
