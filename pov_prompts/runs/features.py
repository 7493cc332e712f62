"""Clip features of a whole video, from a trained run."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import PathLike, refuse_existing
from pov_prompts._utils.identity import file_digests, job_hash
from pov_prompts._utils.progress import say, track
from pov_prompts.backbones.weights.snapshot import Snapshot
from pov_prompts.data.dataset import sliding_clips
from pov_prompts.data.leaks import content_hash
from pov_prompts.data.video.opening import open_video
from pov_prompts.runs.run import Run
from pov_prompts.temporal import Config, Features
from pov_prompts.temporal.feature_files import read_notes, write_features
from pov_prompts.training.placing import place
from pov_prompts.training.runtime import Runtime

WINDOW, STRIDE = 2.0, 0.25


def extractor_name(run: Run) -> str:
    """A hash of the backbone and of how it sees clips. Adapting to a camera does not change it."""
    weights, seen = Snapshot.of(run.model.backbone.state_dict()).fingerprint(), run.preprocessing
    coarsest = weights.get("bfloat16") or weights["float16"]
    return job_hash(coarsest, seen.num_frames, seen.size, seen.mean, seen.std, seen.crop)


def extract_all(
    run: Run,
    videos: Mapping[Path, Path],
    *,
    batch_size: int,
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
    batch_size: int = 8,
    fps: float | None = None,
    precision: str = "auto",
    device: str = "auto",
    recipe: str = "",
    overwrite: bool = False,
) -> None:
    """Save a row for each `window` seconds of `video`, one every `stride`, as safetensors.

    The video is decoded once and one batch is held at a time. Without `view`, the joint prompt is
    used. `fps` is for folders of frames. `recipe` is noted in the file.
    """
    if batch_size < 1 or not (window > 0 and stride > 0):
        raise InputError("The window, the stride and the batch size must all be above 0.")
    with open_video(video, fps) as footage:
        duration = footage.duration
    runtime = Runtime(precision, device=device)
    model, preprocessing = place(run.model, runtime).eval(), run.preprocessing

    def batches() -> Iterator[tuple[tuple[float, ...], np.ndarray]]:
        windows = sliding_clips(
            video,
            preprocessing.num_frames,
            preprocessing.size,
            window,
            stride,
            fps=fps,
            crop=preprocessing.crop,
        )
        windows = track(windows, Path(video).name, int(max(duration - window, 0) / stride) + 1)
        while batch := list(islice(windows, batch_size)):
            times, clips = zip(*batch, strict=True)
            with torch.inference_mode(), runtime.autocast():
                rows = model.features(
                    preprocessing(torch.stack(clips).to(runtime.device)), view=view
                )
            yield times, rows.float().cpu().numpy()

    notes = {"view": view or "", "window": str(window), "recipe": recipe}
    notes |= {"extractor": extractor_name(run), "video": content_hash(Path(video)) or ""}
    write_features(out, batches(), duration=duration, notes=notes, overwrite=overwrite)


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
