"""`check`: is a manifest ready to use?"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from pov_prompts.data.manifest import Manifest


def check(
    manifest: Annotated[Path, typer.Argument(help="The manifest to check.")],
    against: Annotated[
        Path | None, typer.Option(help="A test manifest, to check too and to search for leaks.")
    ] = None,
) -> None:
    """Summarise a manifest, and list every row that cannot be used. Exits with 1 if any is found."""
    from pov_prompts.data.checks import describe_leaks, find_leaks, find_problems, footprint
    from pov_prompts.data.manifest import parse_manifest

    manifests, problems = [], []
    for path in filter(None, (manifest, against)):
        parsed, faults = parse_manifest(path)
        _print_summary(parsed)
        manifests.append(parsed)
        problems += faults + [str(problem) for problem in find_problems(parsed)]
    if against:
        leaks = find_leaks(footprint(manifests[0].rows), manifests[1].rows)
        problems += [f"Leak in {against}: {sentence}" for sentence in describe_leaks(leaks)]
    if problems:
        count = f"{len(problems):,} problem{'s' * (len(problems) > 1)} found."
        typer.echo("\n".join([*problems, count]), err=True)
        raise typer.Exit(1)
    typer.echo("No problems or leaks found." if against else "No problems found.")


def _print_summary(manifest: "Manifest") -> None:
    from collections import defaultdict

    from rich.console import Console
    from rich.table import Column, Table

    by_view = defaultdict(list)
    for row in manifest.rows:
        by_view[row.view].append(row)
    counts = ("clips", "labelled", "classes", "events", "with boxes")
    table = Table("view", *(Column(name, justify="right") for name in counts), box=None)
    for view, rows in by_view.items():
        labels = [row.label for row in rows if row.label]
        events = {row.event for row in rows if row.event}
        boxed = sum(row.boxes is not None for row in rows)
        numbers = (len(rows), len(labels), len(set(labels)), len(events), boxed)
        table.add_row(view, *(f"{number:,}" for number in numbers))
    typer.echo(manifest.path)
    Console(markup=False, emoji=False, highlight=False).print(table)
