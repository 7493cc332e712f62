"""`temporal`: training and using long-video models."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from pov_prompts._utils.errors import InputError
from pov_prompts.cli.long_video_options import (
    Extractor,
    Outputs,
    Rate,
    Seed,
    Source,
    View,
    read_features,
)
from pov_prompts.cli.options import (
    AsJson,
    OutFolder,
    Overwrite,
    print_json,
)

app = typer.Typer(help="Train and use models that reason over long videos.", no_args_is_help=True)

Model = Annotated[str, Argument(help="A temporal model's folder or Hub repository.")]
Manifest = Annotated[Path, Argument(help="Labelled segments; `video` names feature files.")]


@app.command()
def train(
    manifest: Manifest,
    out: OutFolder,
    tasks: Annotated[
        str,
        Option(
            help="With commas: segmentation, moments, action, boundary, activity, next, "
            "order, narration."
        ),
    ] = "segmentation",
    system: Annotated[
        str | None, Option(help="egopack, hier-egopack (the default) or hiero (for narration).")
    ] = None,
    backpack: Annotated[str | None, Option(help="A trained model to learn one task from.")] = None,
    rate: Rate = None,
    epochs: Annotated[int, Option(min=1)] = 120,
    batch_size: Annotated[int, Option(min=1, help="Chunks of video in a step.")] = 4,
    learning_rate: Annotated[float, Option(min=0)] = 3e-3,
    width: Annotated[int | None, Option(help="The model's channels; 64 by default.")] = None,
    levels: Annotated[int | None, Option(help="Levels of the pyramid.")] = None,
    node_seconds: Annotated[float | None, Option(help="A node's length; 0.267 by default.")] = None,
    text_encoder: Annotated[str | None, Option(help="A transformers model, for narration.")] = None,
    augment: Annotated[bool, Option(help="Disturb the training features.")] = True,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Train on labelled segments. The saved model is also a backpack for later tasks."""
    from dataclasses import replace

    from pov_prompts.runs.long_videos import train_from_manifest
    from pov_prompts.training.temporal import SCHEDULE

    schedule = replace(
        SCHEDULE, epochs=epochs, batch_size=batch_size, learning_rate=learning_rate, seed=seed
    )
    settings: dict = {
        "system": system,
        "width": width,
        "levels": levels,
        "node_seconds": node_seconds,
        "text_encoder": text_encoder,
    }
    train_from_manifest(
        manifest,
        out,
        tasks.replace(",", " ").split(),
        rate=rate,
        backpack=backpack,
        schedule=schedule,
        augment=augment,
        overwrite=overwrite,
        **{name: value for name, value in settings.items() if value is not None},
    )
    typer.echo(f"Saved {out}. Score it with: pov-prompts temporal evaluate {out} TEST.csv")


@app.command()
def evaluate(model: Model, manifest: Manifest, rate: Rate = None, as_json: AsJson = False) -> None:
    """Score each of a model's tasks, with simple baselines beside it."""
    from pov_prompts.report.timeline import print_rows
    from pov_prompts.runs.long_videos import evaluate_manifest, load_model

    scores = evaluate_manifest(load_model(model), manifest, rate=rate)
    if as_json:
        print_json(scores)
        return
    for task, methods in scores.items():
        print_rows(task, [{"method": name} | row for name, row in methods.items()])


@app.command()
def predict(
    model: Model,
    source: Source,
    rate: Rate = None,
    span: Annotated[
        list[str] | None, Option(help="START:END in seconds, for action, boundary and order.")
    ] = None,
    query: Annotated[list[str] | None, Option(help="A sentence to find in the video.")] = None,
    step: Annotated[
        list[str] | None, Option(help="A step's name, to label the video with.")
    ] = None,
    min_score: Annotated[float, Option(help="Leave out moments that score less.")] = 0.3,
    run: Extractor = None,
    view: View = None,
    out: Outputs = None,
    as_json: AsJson = False,
    overwrite: Overwrite = False,
) -> None:
    """Say what happens in a video, when, and what comes next."""
    from pov_prompts.report import timeline
    from pov_prompts.runs.long_videos import answer, load_model

    timeline.check_outputs(out or [], overwrite=overwrite)
    spans = [_span(text) for text in span or []]
    answers = answer(
        load_model(model),
        read_features(source, rate, run, view),
        spans=spans,
        queries=query or [],
        step_names=step or [],
        min_score=min_score,
    )
    if out:
        timed = ("localisation", "grounding", "action", "segmentation", "moments")
        if not (task := next((name for name in timed if name in answers), None)):
            raise InputError("These answers are not a timeline. Use --json in place of --out.")
        timeline.write_timeline(out, answers[task], overwrite=overwrite)
    if as_json:
        print_json({name: timeline.rounded(rows) for name, rows in answers.items()})
        return
    for name, rows in answers.items():
        timeline.print_rows(name, rows)


def _span(text: str) -> tuple[float, float]:
    try:
        start, end = map(float, text.split(":"))
    except ValueError:
        raise InputError(f"--span {text!r} should be START:END in seconds, like 3:7.5") from None
    return start, end


@app.command()
def push(
    model: Model,
    repo_id: Annotated[str, Argument(help="The Hub repository, as owner/name.")],
    public: Annotated[bool, Option("--public", help="Make a new repository public.")] = False,
) -> None:
    """Share a model and its backpack on the Hugging Face Hub."""
    from pov_prompts import temporal

    typer.echo(temporal.push_to_hub(temporal.load(model), repo_id, private=not public))
