"""Clip features of a whole video, from a trained run."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from pov_prompts.data.dataset import sliding_clips
from pov_prompts.data.video import open_video
from pov_prompts.errors import InputError
from pov_prompts.files import PathLike
from pov_prompts.progress import track
from pov_prompts.runs.run import Run
from pov_prompts.temporal.features import write_features
from pov_prompts.training.runtime import Runtime


def extract_features(
    run: Run,
    video: PathLike,
    out: PathLike,
    *,
    view: str | None = None,
    window: float = 2.0,
    stride: float = 0.25,
    batch_size: int = 8,
    fps: float | None = None,
    precision: str = "auto",
    overwrite: bool = False,
) -> None:
    """Save a row for each `window` seconds of `video`, one every `stride`, as safetensors.

    The video is decoded once and one batch is held at a time. Without `view`, the joint prompt is
    used. `fps` is for folders of frames.
    """
    if batch_size < 1 or not (window > 0 and stride > 0):
        raise InputError("The window, the stride and the batch size must all be above 0.")
    with open_video(video, fps) as footage:
        duration = footage.duration
    runtime = Runtime(precision)
    model, preprocessing = run.model.to(runtime.device).eval(), run.preprocessing

    def batches() -> Iterator[tuple[tuple[float, ...], np.ndarray]]:
        windows = sliding_clips(
            video, preprocessing.num_frames, preprocessing.size, window, stride, fps=fps
        )
        windows = track(windows, Path(video).name, int(max(duration - window, 0) / stride) + 1)
        while batch := list(islice(windows, batch_size)):
            times, clips = zip(*batch, strict=True)
            with torch.inference_mode(), runtime.autocast():
                rows = model.features(
                    preprocessing(torch.stack(clips).to(runtime.device)), view=view
                )
            yield times, rows.float().cpu().numpy()

    notes = {"view": view or "", "window": str(window)}
    write_features(out, batches(), duration=duration, notes=notes, overwrite=overwrite)
