"""`views`: grouping clips by camera."""

from collections import Counter
from typing import Annotated

import typer

from pov_prompts._utils.files import refuse_existing
from pov_prompts.cli import options


def views(
    manifest: options.ManifestPath,
    out: options.OutFile,
    count: Annotated[
        int | None,
        typer.Option(
            help="How many cameras there are.", min=1, show_default="from the events, or a guess"
        ),
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Group clips that have no view by camera, and write a manifest with a view column.

    Example: pov-prompts views clips.csv --count 5 --out with-views.csv
    """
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
