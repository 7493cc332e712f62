"""`train`, `adapt` and `demo`: the commands that make a run."""

from pathlib import Path
from typing import Annotated

import typer

from pov_prompts.cli import options
from pov_prompts.cli.options import with_settings
from pov_prompts.errors import InputError
from pov_prompts.runs.settings import AdaptSettings, TrainSettings


@with_settings(TrainSettings)
def train(
    manifest: options.ManifestPath,
    out: options.OutFolder,
    settings: TrainSettings,
    test: Annotated[Path | None, typer.Option(help="A manifest to score the run on.")] = None,
    overwrite: options.Overwrite = False,
    tracker: options.Tracker = None,
    precision: options.Precision = "auto",
    workers: options.Workers = None,
) -> None:
    """Train a backbone and view prompts. If it is stopped, the same command goes on from there."""
    from pov_prompts.data.manifest import read_manifest
    from pov_prompts.report.tables import print_scores
    from pov_prompts.runs.evaluate import evaluate
    from pov_prompts.runs.rows import labelled, readable_rows
    from pov_prompts.runs.train import source_rows, train
    from pov_prompts.runs.workspace import job_in

    with job_in(out, overwrite, precision, workers, tracker) as job:
        source = source_rows(read_manifest(manifest), settings)
        held_out = read_manifest(test) if test else None
        if held_out:
            readable_rows(labelled(held_out))
        run = train(source, settings, job.runtime, job.checkpoints(settings.job(), source.rows))
        if held_out:
            run.metrics["scores"] = evaluate(run, held_out, job.runtime).scores
        job.save(run)
    if held_out and job.runtime.rank == 0:
        print_scores(run.metrics["scores"])


@with_settings(AdaptSettings)
def adapt(
    run: options.RunName,
    manifest: options.ManifestPath,
    view: Annotated[str, typer.Option(help="The new camera, as the manifest names it.")],
    out: options.OutFolder,
    settings: AdaptSettings,
    overwrite: options.Overwrite = False,
    tracker: options.Tracker = None,
    precision: options.Precision = "auto",
    workers: options.Workers = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
) -> None:
    """Add a camera to a copy of a run. Its labels are read only with --shots."""
    from pov_prompts.data.manifest import read_manifest
    from pov_prompts.runs.adapt import adapt, plan_lesson
    from pov_prompts.runs.workspace import job_in
    from pov_prompts.weights.snapshot import Snapshot

    if out.resolve() == Path(run, subfolder or "").resolve():
        raise InputError(f"{run} is never changed by adapting. Choose another --out.")
    with job_in(out, overwrite, precision, workers, tracker) as job:
        loaded = options.load_run(run, revision, subfolder)
        lesson = plan_lesson(loaded, read_manifest(manifest), view, settings)
        recipe = (settings.job(), Snapshot.of(loaded.model.state_dict()).fingerprint())
        checkpoints = job.checkpoints(recipe, lesson.rows + lesson.teachers)
        adapt(loaded, lesson, settings, job.runtime, checkpoints)
        job.save(loaded)


def demo(
    out: Annotated[Path, typer.Option(help="The folder for its files.")] = Path("pov-demo"),
    epochs: Annotated[int, typer.Option(help="Of stage 1.", min=1)] = 15,
    repeats: Annotated[int, typer.Option(help="Performances of each action.", min=2)] = 10,
    overwrite: options.Overwrite = False,
) -> None:
    """Film a synthetic scene with five cameras, train on four, and score the head camera."""
    import shlex

    from pov_prompts.cli.app import app
    from pov_prompts.data.demo import FIXED_VIEWS, write_demo
    from pov_prompts.files import refuse_existing
    from pov_prompts.progress import say

    run = out / "run"
    refuse_existing(run / "config.json", overwrite=overwrite)
    say(f"Filming a synthetic scene into {out}.")
    if overwrite or not (out / "train.csv").exists():
        write_demo(out, train_repeats=repeats, test_repeats=repeats // 2, overwrite=overwrite)
    recipe = ["--backbone", "mvit-tiny", "--epochs", epochs, "--view-epochs", 2]
    commands = [
        ["train", out / "train.csv", "--views", ",".join(FIXED_VIEWS), *recipe, "--out", run]
        + ["--overwrite"] * overwrite,
        ["evaluate", run, out / "test.csv"],
    ]
    for command in commands:
        arguments = [str(part) for part in command]
        say(f"\n$ pov-prompts {shlex.join(arguments)}")
        app(arguments, standalone_mode=False)
