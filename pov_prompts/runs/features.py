"""Clip features of a whole video, from a trained run."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import PathLike, refuse_existing
from pov_prompts._utils.identity import file_digests, job_hash
from pov_prompts._utils.progress import say
from pov_prompts.backbones.weights.snapshot import Snapshot
from pov_prompts.data.dataset import sliding_windows
from pov_prompts.data.leaks import content_hash
from pov_prompts.data.manifest import Row
from pov_prompts.data.sync.overlapping import OverlappingClips
from pov_prompts.data.video.opening import open_video
from pov_prompts.runs.run import Run
from pov_prompts.temporal import Config, Features
from pov_prompts.temporal.features.files import read_notes, write_features
from pov_prompts.training.reading import Chosen, Inputs, read
from pov_prompts.training.runtime import Runtime

WINDOW, STRIDE = 2.0, 0.25
_WINDOWS_AT_ONCE = 2**13  # Their features are held in memory.


def extractor_name(run: Run) -> str:
    """A hash of the backbone's weights and preprocessing, which adapting leaves unchanged."""
    weights, seen = Snapshot.of(run.model.backbone.state_dict()).fingerprint(), run.preprocessing
    coarsest = weights.get("bfloat16") or weights["float16"]
    return job_hash(coarsest, seen.num_frames, seen.size, seen.mean, seen.std, seen.crop)


def extract_all(
    run: Run,
    videos: Mapping[Path, Path],
    *,
    batch_size: int | None,
    overwrite: bool,
    device: str = "auto",
    **settings: Any,
) -> Iterator[Path]:
    """Extract the features of `videos`, which are keyed by the file to write, and yield each file.

    A file that the same run made of the same video with the same `settings` is kept, so that a
    job that was stopped goes on.
    """
    job = (Snapshot.of(run.model.state_dict()).fingerprint(), run.preprocessing, settings)
    waiting = {}
    for out, video in videos.items():
        recipe = job_hash(job, file_digests([video])[video])
        if overwrite or read_notes(out).get("recipe") != recipe:
            waiting[out] = recipe
    refuse_existing(*(waiting or videos), overwrite=overwrite)
    if done := len(videos) - len(waiting):
        say(f"{done:,} of {len(videos):,} videos were done before.")
    settings |= {"batch_size": batch_size, "overwrite": overwrite, "device": device}
    for out, video in videos.items():
        if out in waiting:
            extract_features(run, video, out, recipe=waiting[out], **settings)
        yield out


def extract_features(
    run: Run,
    video: PathLike,
    out: PathLike,
    *,
    view: str | None = None,
    window: float = WINDOW,
    stride: float = STRIDE,
    batch_size: int | None = None,
    fps: float | None = None,
    precision: str = "auto",
    device: str = "auto",
    recipe: str = "",
    overwrite: bool = False,
) -> None:
    """Save a row for each `window` seconds of `video`, one every `stride`, as safetensors.

    Without `view`, the joint prompt is used. `batch_size` suits the device by default. `fps` is for
    folders of frames. `recipe` is a hash of the job, stored so that a rerun can skip this file.
    """
    if batch_size is not None and batch_size < 1:
        raise InputError(f"The batch size must be above 0, not {batch_size}.")
    with open_video(video, fps) as footage:
        duration, (starts, length) = footage.duration, sliding_windows(footage, window, stride)
    runtime, model, shape = Runtime(precision, device=device), run.model, run.preprocessing

    def parts() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for part in np.split(starts, range(_WINDOWS_AT_ONCE, len(starts), _WINDOWS_AT_ONCE)):
            rows = [Row(Path(video), "", start=s, end=s + length, fps=fps) for s in part.tolist()]
            clips = OverlappingClips(rows, shape.num_frames, shape.size, crop=shape.crop)
            every = Chosen(Inputs(clips, shape), range(len(rows)))
            found = read(model, every, view, runtime, batch_size=batch_size)
            # If the model outputs embeddings, those include the view's correction. For a classifier
            # the correction is on the logits, so take the features before them.
            values = found.outputs if model.gives_embeddings else found.features
            yield part + length / 2, values.numpy()

    notes = {"view": view or "", "window": str(window), "recipe": recipe}
    notes |= {"extractor": extractor_name(run), "video": content_hash(Path(video)) or ""}
    write_features(out, parts(), duration=duration, notes=notes, overwrite=overwrite)


def features_of(
    run: Run, video: PathLike, config: Config | None = None, **options: Any
) -> Features:
    """A video's features in memory. `options` are those of `extract_features`.

    The window and stride default to those that the model with `config` was trained with.
    """
    given = {name: value for name, value in options.items() if value is not None}
    if config and config.window:
        given = {"window": config.window, "stride": config.stride or STRIDE} | given
    elif config and "window" not in given:
        say(f"The model does not record its window. Give --window unless it was {WINDOW:g} s.")
    with TemporaryDirectory() as folder:
        path = Path(folder, "features.safetensors")
        extract_features(run, video, path, **given)
        features = Features.load(path)
        # Copies, since Windows cannot remove a file that is still mapped.
        features = replace(features, values=features.values.copy(), times=features.times.copy())
    return replace(features, name=str(video))
