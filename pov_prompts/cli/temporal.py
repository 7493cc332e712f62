"""`temporal`: training and using long-video models."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from pov_prompts._utils.errors import InputError
from pov_prompts.cli import long_video_options as long
from pov_prompts.cli.options import AsJson, Device, OutFolder, Overwrite, print_json

app = typer.Typer(help="Train and use models that reason over long videos.", no_args_is_help=True)

Model = Annotated[str, Argument(help="A long-video model's folder, or its repository on the Hub.")]
Manifest = Annotated[
    Path, Argument(help="A CSV file with a row per action, whose video column names feature files.")
]
_shape = partial(Option, rich_help_panel="The model")
_training = partial(Option, rich_help_panel="Training")
_question = partial(Option, rich_help_panel="Questions")


@app.command()
def train(
    manifest: Manifest,
    out: OutFolder,
    tasks: Annotated[
        str,
        Option(
            help="What to learn, with commas between: segmentation, moments, action, boundary, "
            "activity, next, order or narration."
        ),
    ] = "segmentation",
    rate: long.Rate = None,
    backpack: Annotated[
        str | None, Option(help="A trained model to start one new task from. By default, none.")
    ] = None,
    system: Annotated[
        str | None,
        _shape(
            help="egopack, hier-egopack or hiero. By default hier-egopack; hiero for narration."
        ),
    ] = None,
    width: Annotated[int | None, _shape(help="Channels in each layer; 64 by default.")] = None,
    levels: Annotated[
        int | None,
        _shape(help="How many time scales the model has. By default 5, or 4 for hiero."),
    ] = None,
    node_seconds: Annotated[
        float | None, _shape(help="Seconds that one node of the graph covers; 0.267 by default.")
    ] = None,
    text_encoder: Annotated[
        str | None,
        _shape(help="The transformers model that embeds narrations; all-MiniLM-L6-v2 by default."),
    ] = None,
    epochs: Annotated[int, _training(min=1, help="Passes over the training videos.")] = 120,
    batch_size: Annotated[int, _training(min=1, help="Chunks of video in each step.")] = 4,
    learning_rate: Annotated[
        float, _training(min=0, help="The peak of the cosine learning-rate schedule.")
    ] = 3e-3,
    augment: Annotated[
        bool, _training(help="Stretch, blend and add noise to the training features.")
    ] = True,
    seed: long.Seed = 0,
    any_extractor: long.AnyExtractor = False,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Train on labelled segments. The saved model is also a backpack for later tasks.

    Example: pov-prompts temporal train train.csv --tasks segmentation,next --out model
    """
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
        device=device,
        any_extractor=any_extractor,
        overwrite=overwrite,
        **{name: value for name, value in settings.items() if value is not None},
    )
    typer.echo(f"Saved {out}. Score it with: pov-prompts temporal evaluate {out} TEST.csv")


@app.command()
def evaluate(
    model: Model,
    manifest: Manifest,
    rate: long.Rate = None,
    as_json: AsJson = False,
    any_extractor: long.AnyExtractor = False,
    device: Device = "auto",
) -> None:
    """Score each of a model's tasks, with simple baselines beside it.

    Example: pov-prompts temporal evaluate model test.csv
    """
    from pov_prompts._utils.progress import say
    from pov_prompts.report.timeline import print_rows
    from pov_prompts.runs.long_videos import evaluate_manifest, leaks, load_model

    scores = evaluate_manifest(load_model(model, device, any_extractor), manifest, rate=rate)
    found = leaks(model, manifest)
    if found is None:
        say("Not checked for leaks: the model keeps no record of its training videos.")
    if as_json:
        print_json(scores | {"leaks": found} if found else scores)
    else:
        for task, methods in scores.items():
            print_rows(task, [{"method": name} | row for name, row in methods.items()])
    for sentence in found or []:
        say(f"These scores are too high, since {sentence}")


@app.command()
def predict(
    model: Model,
    source: Annotated[
        Path, Argument(help="Features (.npy, .npz or .safetensors), or a video with --run.")
    ],
    rate: long.Rate = None,
    out: long.Outputs = None,
    as_json: AsJson = False,
    span: Annotated[
        list[str] | None,
        _question(help="START:END in seconds, for the action, boundary and order tasks to answer."),
    ] = None,
    query: Annotated[list[str] | None, _question(help="A sentence to find in the video.")] = None,
    step: Annotated[
        list[str] | None, _question(help="A step's name to label the video with. Give each one.")
    ] = None,
    min_score: Annotated[float, _question(help="Leave out moments that score less.")] = 0.3,
    run: long.Extractor = None,
    view: long.View = None,
    window: long.Window = None,
    stride: long.Stride = None,
    any_extractor: long.AnyExtractor = False,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Say what happens in a video, when, and what comes next.

    Example: pov-prompts temporal predict model kitchen.safetensors --out actions.vtt
    """
    from pov_prompts.report import timeline
    from pov_prompts.runs.long_videos import answer, load_model

    timeline.check_outputs(out or [], overwrite=overwrite)
    spans = [_span(text) for text in span or []]
    loaded = load_model(model, device, any_extractor)
    (features,) = long.read_features(
        [source],
        loaded.config,
        rate=rate,
        run=run,
        view=view,
        window=window,
        stride=stride,
        device=device,
    )
    answers = answer(
        loaded,
        features,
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
    public: Annotated[
        bool, Option("--public", help="Make a new repository public, not private.")
    ] = False,
) -> None:
    """Share a model and its backpack on the Hugging Face Hub.

    Example: pov-prompts temporal push model me/kitchen-model
    """
    from pov_prompts import temporal

    typer.echo(temporal.load(model).push_to_hub(repo_id, private=not public))
