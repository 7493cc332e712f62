"""`features`, `steps` and `temporal`: from a long video to what happens in it, and when."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from pov_prompts.cli.options import (
    AsJson,
    OutFolder,
    Overwrite,
    Precision,
    RunName,
    load_run,
    print_json,
)
from pov_prompts.errors import InputError

if TYPE_CHECKING:
    from pov_prompts.temporal import Features

app = typer.Typer(help="Train and use models that reason over long videos.", no_args_is_help=True)

Model = Annotated[str, Argument(help="A temporal model's folder or Hub repository.")]
Manifest = Annotated[Path, Argument(help="Labelled segments; `video` names feature files.")]
Source = Annotated[
    Path, Argument(help="Features (.npy, .npz, .safetensors), or a video with --run.")
]
Rate = Annotated[float | None, Option(help="Rows a second, if the features hold no times.")]
Extractor = Annotated[str | None, Option(help="The run that turns a video into features.")]
View = Annotated[str | None, Option(help="The camera. By default, the joint prompt.")]
Outputs = Annotated[
    list[Path] | None, Option(help="Also write a .json, .csv, .vtt, .png or .svg; repeatable.")
]
Seed = Annotated[int, Option(min=0, max=2**32, help="Seeds every random choice.")]


def features(
    run: RunName,
    videos: Annotated[list[Path], Argument(help="Video files, or folders of frames.")],
    out: Annotated[Path, Option(help="A folder, or for one video a .safetensors file.")] = Path(),
    view: View = None,
    window: Annotated[float, Option(help="Seconds in each clip.")] = 2.0,
    stride: Annotated[float, Option(help="Seconds from one clip to the next.")] = 0.25,
    batch_size: Annotated[int, Option(min=1, help="Clips held at a time.")] = 8,
    fps: Annotated[float | None, Option(help="The rate of a folder of frames.")] = None,
    precision: Precision = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Save timed clip features of each video, as NAME.safetensors. A stopped job goes on."""
    from pov_prompts.runs.features import extract_all

    if out.suffix.lower() in (".npy", ".npz"):
        raise InputError(
            f"Features are saved as safetensors. Use {out.with_suffix('.safetensors')}."
        )
    targets = [
        out if out.suffix == ".safetensors" else out / f"{v.stem}.safetensors" for v in videos
    ]
    if len(set(targets)) < len(targets):
        raise InputError(f"Two of the videos would share a file in {out}. Extract them separately.")
    for target in extract_all(
        load_run(run),
        dict(zip(targets, videos, strict=True)),
        view=view,
        window=window,
        stride=stride,
        batch_size=batch_size,
        fps=fps,
        precision=precision,
        overwrite=overwrite,
    ):
        typer.echo(target)


def _read(source: Path, rate: float | None, run: str | None, view: str | None) -> "Features":
    from pov_prompts.temporal import Features
    from pov_prompts.temporal.feature_files import SUFFIXES

    if source.suffix.lower() in SUFFIXES:
        if run or view:
            raise InputError(f"{source} holds features already. --run and --view are for videos.")
        return Features.load(source, rate=rate)
    if run is None:
        raise InputError(
            f"{source} is not a feature file ({', '.join(SUFFIXES)}). For a video, name the run "
            "that is to extract its features with --run."
        )

    from tempfile import TemporaryDirectory

    from pov_prompts.runs.features import extract_features

    with TemporaryDirectory() as folder:
        path = Path(folder, "features.safetensors")
        extract_features(load_run(run), source, path, view=view, fps=rate)
        return Features.load(path)


def steps(
    source: Source,
    rate: Rate = None,
    steps: Annotated[int, Option(help="How many different steps to find.")] = 7,
    method: Annotated[
        str | None, Option(help="sticky (default), ordered, kmeans, spectral, chunks, random.")
    ] = None,
    model: Annotated[str | None, Option(help="Cluster a trained temporal model's nodes.")] = None,
    run: Extractor = None,
    view: View = None,
    seed: Seed = 0,
    out: Outputs = None,
    as_json: AsJson = False,
    overwrite: Overwrite = False,
) -> None:
    """Find the steps of a video, with no labels."""
    from pov_prompts import temporal
    from pov_prompts.report import timeline

    timeline.check_outputs(out or [], overwrite=overwrite)
    if model and method:
        raise InputError("Give --method or --model, not both.")
    video = _read(source, rate, run, view)
    if model:
        found = temporal.learn_procedure(temporal.load(model), video, steps, seed=seed)
    else:
        found = temporal.find_steps(video, steps, method=method or "sticky", seed=seed)
    rows = [{"start": step.start, "end": step.end, "step": step.label} for step in found]
    timeline.write_timeline(out or [], rows, overwrite=overwrite)
    if as_json:
        print_json(timeline.rounded(rows))
    else:
        timeline.print_rows(str(source), rows)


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

    from pov_prompts.runs.temporal.jobs import train_from_manifest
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
    from pov_prompts.runs.temporal.jobs import evaluate_manifest, load_model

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
    from pov_prompts.runs.temporal.jobs import answer, load_model

    timeline.check_outputs(out or [], overwrite=overwrite)
    spans = [_span(text) for text in span or []]
    answers = answer(
        load_model(model),
        _read(source, rate, run, view),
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
