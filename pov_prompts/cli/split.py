"""`split`: one manifest into those for training and testing."""

from typing import Annotated

from typer import Option, echo

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.cli import options


def split(
    manifest: options.ManifestPath,
    out: options.OutFolder,
    by: Annotated[
        str | None,
        Option(
            help="The column whose groups stay on one side, such as person.",
            show_default="recording",
        ),
    ] = None,
    test: Annotated[
        float | None, Option(help="The share of the rows to test on.", show_default="0.2")
    ] = None,
    val: Annotated[
        float | None, Option(help="The share to validate or adapt on.", show_default="none")
    ] = None,
    seed: Annotated[int, Option(help="Seeds the draw.", min=0)] = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Split a manifest into train.csv and test.csv, with each recording and event on one side.

    Example: pov-prompts split clips.csv --by person --test 0.3 --out splits

    If the manifest has a 'split' column, that is followed, unless a column or a share is given.
    """
    from pov_prompts.data.manifest import read_manifest
    from pov_prompts.data.splits import split_manifest, write_splits

    rows = read_manifest(manifest, require_view=False).rows
    sides = split_manifest(rows, test=test, val=val, by=by, seed=seed)
    if any((out / f"{name}.csv").resolve() == manifest.resolve() for name in sides):
        raise InputError(f"This would replace {manifest} with a part of it. Choose another --out.")
    write_splits(out, sides, overwrite=overwrite)
    classes = {row.label for row in rows if row.label}
    for name, side in sides.items():
        missing = sorted(classes.difference(row.label for row in side))
        lacks = f" It lacks the classes {listed(missing)}." if missing else ""
        echo(f"{out / name}.csv has {len(side):,} rows ({len(side) / len(rows):.0%}).{lacks}")
    if left_out := len(rows) - sum(map(len, sides.values())):
        echo(f"{left_out:,} rows are left out, since their 'split' cell is empty.")
