"""Training, scoring and querying long-video models, given the paths of files."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from pov_prompts import temporal
from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.files import PathLike
from pov_prompts._utils.progress import say
from pov_prompts.data.leaks import describe_leaks, find_leaks, footprint
from pov_prompts.data.manifest import Row, read_manifest
from pov_prompts.runs.run import read_record
from pov_prompts.runs.workspace import Job
from pov_prompts.temporal import Features, TemporalModel
from pov_prompts.temporal.config import parts
from pov_prompts.temporal.features.files import read_notes
from pov_prompts.temporal.features.text import DEFAULT_ENCODER, embed_sentences
from pov_prompts.temporal.models.folder import check_place
from pov_prompts.temporal.tasks.manifest import read_videos
from pov_prompts.training.loop import Schedule
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.temporal import SCHEDULE, evaluate, new_model, placed, train


def train_from_manifest(
    manifest: PathLike,
    out: PathLike,
    tasks: Sequence[str] = ("segmentation",),
    *,
    rate: float | None = None,
    backpack: PathLike | None = None,
    schedule: Schedule = SCHEDULE,
    augment: bool = True,
    device: str = "auto",
    any_extractor: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> TemporalModel:
    """Train on a manifest of labelled segments and save the model. `settings` go to `Config`.

    The same call, after one that was stopped, goes on from the last finished epoch.
    """
    check_place(out, overwrite=overwrite)
    job = Job(Path(out), overwrite, Runtime("float32", device=device))
    source = None if backpack is None else load_model(backpack, "cpu", any_extractor)
    encoder = settings.setdefault("text_encoder", DEFAULT_ENCODER) if "narration" in tasks else None
    channels = source.config.input_size if source else None
    videos = read_videos(manifest, rate=rate, text_encoder=encoder, channels=channels)
    model = new_model(videos, tasks, source=source, seed=schedule.seed, **settings)

    rows = read_manifest(manifest, require_view=False).rows
    seen = footprint(_whole_videos(rows))
    for kind, hashes in read_record(Path(backpack), "footprint").items() if backpack else ():
        seen[kind] = sorted({*seen.get(kind, ()), *hashes})
    sources = [source] if source else []
    state = (
        job.checkpoints((model.config, schedule, augment, rate), rows, *sources)
        / "state.safetensors"
    )
    losses = train(model, videos, schedule, job.runtime, augment=augment, checkpoint=state)
    record = asdict(schedule) | {"augment": augment, "losses": losses}
    job.finish(
        partial(model.save_pretrained, out, training=record, footprint=seen, overwrite=overwrite)
    )
    return model


def load_model(
    location: PathLike, device: str = "auto", any_extractor: bool = False
) -> TemporalModel:
    """Load a model onto `device`, by default the best one."""
    model = temporal.load(location)
    model.any_extractor = any_extractor
    return placed(model, Runtime("float32", device=device))


def _whole_videos(rows: Sequence[Row]) -> list[Row]:
    """The rows to check for leaks: one for each whole feature file, since a model sees all of it.

    A file that records its source video gets a second row with that video's hash as its recording.
    Other features of the same video then count as a leak too.
    """
    whole = list({(row.video, row.event, row.recording): row for row in rows}.values())
    whole = [replace(row, start=None, end=None) for row in whole]
    footage = [(row, read_notes(row.video).get("video")) for row in whole]
    return whole + [replace(row, event=None, recording=name) for row, name in footage if name]


def leaks(location: PathLike, manifest: PathLike) -> list[str] | None:
    """Messages about the videos, events or recordings in `manifest` that the model was trained on.

    None if the model keeps no record of its training videos.
    """
    if not (seen := read_record(Path(location), "footprint")):
        return None
    found = find_leaks(seen, _whole_videos(read_manifest(manifest, require_view=False).rows))
    closest = {leak.row.video: replace(leak, name=leak.row.name) for leak in reversed(found)}
    return describe_leaks(list(reversed(closest.values())))


def evaluate_manifest(
    model: TemporalModel, manifest: PathLike, *, rate: float | None = None
) -> dict[str, dict[str, dict[str, float]]]:
    """Scores by task, method and metric."""
    config = model.config
    videos = read_videos(
        manifest,
        rate=rate,
        text_encoder=_encoder(model) if "narration" in config.tasks else None,
        channels=config.input_size,
        pairs=len(config.label_sets) == 2,
    )
    names = {parts(action) for video in videos for action in video.actions}
    unknown = sorted(" ".join(name) for name in names if list(name) not in config.actions)
    if "activity" in config.tasks:
        unknown += sorted({v.activity for v in videos if v.activity}.difference(config.activities))
    if unknown and config.tasks != ["narration"]:
        say(f"{manifest}: training never saw {listed(unknown)}. They count against the model.")
    scores = evaluate(model, videos)
    if missing := [task for task in config.tasks if task not in scores]:
        say(f"{manifest} has no labels for {listed(missing)}.")
    return scores


def _encoder(model: TemporalModel) -> str:
    model.task("narration")
    if model.config.text_encoder is None:
        raise InputError("The model names no text encoder. Give it sentence embeddings in Python.")
    return model.config.text_encoder


def answer(
    model: TemporalModel,
    features: Features,
    *,
    spans: Sequence[tuple[float, float]] = (),
    queries: Sequence[str] = (),
    step_names: Sequence[str] = (),
    min_score: float = 0.3,
) -> dict[str, list[dict[str, Any]]]:
    """Like `temporal.predict`; also grounds `queries` and localises `step_names`, given as text."""
    answers = temporal.predict(model, features, spans, min_score=min_score)
    if queries or step_names:
        vectors = embed_sentences([*queries, *step_names], _encoder(model))
        found = temporal.candidates(model, features)
        for query, vector in zip(queries, vectors, strict=False):
            best = temporal.ground(model, found, vector)
            answers.setdefault("grounding", []).extend(
                s._replace(label=query)._asdict() for s in best
            )
        if step_names:
            located = temporal.localise(model, found, vectors[len(queries) :])
            answers["localisation"] = [
                s._replace(label=step_names[s.label])._asdict() for s in located
            ]
    if not answers:
        raise InputError(
            f"The model's tasks, {listed(model.config.tasks)}, need a question: --span for "
            "'action' and 'boundary', two of them for 'order', --query or --step for 'narration'."
        )
    return answers
