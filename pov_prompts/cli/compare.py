"""`compare`: the paper's tables, for any multi-camera data."""

from pathlib import Path
from typing import Annotated

import typer

from pov_prompts._utils.errors import InputError
from pov_prompts.cli import options
from pov_prompts.cli.options import with_settings
from pov_prompts.runs.settings import AdaptSettings, TrainSettings, split_names


@with_settings(TrainSettings, leave_out=("seed",))
def compare(
    train: Annotated[Path, typer.Argument(help="A manifest of the source cameras' clips.")],
    test: Annotated[Path, typer.Argument(help="The clips to score.")],
    targets: Annotated[str, typer.Option(help="The cameras to adapt to, such as the head's.")],
    settings: TrainSettings,
    source: str | None,
    adapt_on: Annotated[
        Path | None,
        typer.Option(
            help="Separate footage to adapt on. "
            "By default, the targets' rows of TRAIN, on which teachers look too good."
        ),
    ] = None,
    unseen: Annotated[str, typer.Option(help="Fixed cameras to hold out and score too.")] = "",
    seeds: Annotated[
        str, typer.Option(help="Train and adapt once for each of these seeds.")
    ] = "0,1,2",
    shots: Annotated[
        int, typer.Option(help="How many labels a class few-shot methods get.", min=1)
    ] = 5,
    adapt_epochs: Annotated[
        int, typer.Option(help="How many epochs each zero-shot method runs.", min=1)
    ] = 10,
    ablate: Annotated[
        str,
        typer.Option(
            help="Also vary any of masks, simulated-views, cross-view, level, joint, views."
        ),
    ] = "",
    out: Annotated[
        Path | None, typer.Option(help="A folder that keeps each seed's results for a rerun.")
    ] = None,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    workers: options.Workers = None,
) -> None:
    """Run the paper's four protocols with source only, Tent, SHOT and AaD, and print one table.

    Example: pov-prompts compare train.csv test.csv --adapt-on new.csv --targets head
    """
    from pov_prompts.data.manifest import read_manifest
    from pov_prompts.report.tables import print_comparison
    from pov_prompts.runs.compare import Comparison, Study
    from pov_prompts.training.runtime import Runtime

    numbers = split_names(seeds)
    if not numbers or not all(map(str.isdecimal, numbers)) or not split_names(targets):
        raise InputError("Give --seeds as numbers, such as 0,1,2, and at least one of --targets.")
    cameras = (split_names(targets), split_names(unseen))
    paper = AdaptSettings.load(source, {})
    study = Study(settings, paper, *cameras, shots, adapt_epochs, split_names(ablate))
    runtime = Runtime(precision, workers, device=device)
    comparison = Comparison(
        study,
        read_manifest(train),
        read_manifest(test),
        runtime,
        read_manifest(adapt_on) if adapt_on else None,
    )
    results = [
        {"seed": seed} | result
        for seed in map(int, numbers)
        for result in comparison.results(seed, out)
    ]
    if runtime.rank == 0:
        (options.print_json if as_json else print_comparison)(results)
