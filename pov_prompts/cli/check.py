"""`check`: seeing that a manifest is ready to use."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pov_prompts._utils.errors import listed, printable
from pov_prompts.cli import options

if TYPE_CHECKING:
    from pov_prompts.data.manifest import Manifest


def check(
    manifest: Annotated[Path, typer.Argument(help="The manifest to check.")],
    against: Annotated[
        Path | None, typer.Option(help="A test manifest, to check too and to search for leaks.")
    ] = None,
    run: Annotated[
        str | None,
        typer.Option(help="A run, to check that each of its cameras' footage is that camera's."),
    ] = None,
    device: options.Device = "auto",
) -> None:
    """Summarise a manifest and list unusable or contradictory rows. Exits with 1 if there is one.

    Example: pov-prompts check train.csv --against test.csv
    """
    from pov_prompts.data.checks import find_problems
    from pov_prompts.data.contradictions import find_contradictions
    from pov_prompts.data.leaks import describe_leaks, find_leaks, footprint
    from pov_prompts.data.manifest import parse_manifest

    manifests, problems = [], []
    for path in filter(None, (manifest, against)):
        parsed, faults = parse_manifest(path)
        print_summary(parsed)
        manifests.append(parsed)
        problems += faults + [str(problem) for problem in find_problems(parsed)]
        problems += find_contradictions(parsed.rows)
    if against:
        leaks = find_leaks(footprint(manifests[0].rows), manifests[1].rows)
        for sentence in describe_leaks([leak for leak in leaks if leak.by_design]):
            typer.echo(f"Note on {against}: {sentence}")
        unmeant = describe_leaks([leak for leak in leaks if not leak.by_design])
        problems += [f"Leak in {against}: {sentence}" for sentence in unmeant]
    if run and not problems:
        problems += _wrong_cameras(run, manifests, device)
    if problems:
        count = f"{len(problems):,} problem{'s' * (len(problems) > 1)} found."
        typer.echo(printable("\n".join([*problems, count])), err=True)
        raise typer.Exit(1)
    typer.echo("No problems found.")


def _wrong_cameras(source: str, manifests: list[Manifest], device: str) -> list[str]:
    from pov_prompts.runs.cameras import THOROUGH, wrong_cameras
    from pov_prompts.runs.rows import respelled
    from pov_prompts.training.appearance import appearances
    from pov_prompts.training.runtime import Runtime

    run = options.load_run(source)
    rows = [row for manifest in manifests for row in respelled(manifest, run.model).rows]
    if unknown := {row.view for row in rows}.difference(appearances(run.model)):
        typer.echo(
            printable(f"Not checked: {source} has no record of how {listed(sorted(unknown))} look.")
        )
    return wrong_cameras(run, rows, Runtime(device=device), most=THOROUGH)


def print_summary(manifest: Manifest) -> None:
    from collections import defaultdict

    from pov_prompts.report.tables import print_table

    by_view = defaultdict(list)
    for row in manifest.rows:
        by_view[row.view].append(row)
    lines = []
    for view, rows in by_view.items():
        labels = [row.label for row in rows if row.label]
        events = {row.moment for row in rows if row.moment}
        boxed = sum(row.boxes is not None for row in rows)
        numbers = (len(rows), len(labels), len(set(labels)), len(events), boxed)
        lines.append([view, *(f"{number:,}" for number in numbers)])
    typer.echo(manifest.path)
    print_table(["view", "clips", "labelled", "classes", "events", "with boxes"], lines)
