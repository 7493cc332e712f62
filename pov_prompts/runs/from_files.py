"""Training, adapting, scoring and predicting in one call each, given the paths of files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import PathLike
from pov_prompts.adaptation.result import Adaptation
from pov_prompts.data.manifest import Row, read_manifest
from pov_prompts.runs.adapt import apply_plan, plan_adaptation
from pov_prompts.runs.evaluate import evaluate
from pov_prompts.runs.predict import predict
from pov_prompts.runs.recordings import windows_of_recordings
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import AdaptSettings, TrainSettings
from pov_prompts.runs.timeline import fused_timeline, predict_timelines
from pov_prompts.runs.train import source_rows, train
from pov_prompts.training.runtime import Runtime


def train_run(manifest: PathLike, *, device: str = "auto", **settings: Any) -> Run:
    """Train on a manifest's labelled clips, as `pov-prompts train` does. `run.save` keeps it.

    `settings` are the command's training options, such as `views="front,side"` or `epochs=10`.
    """
    chosen = TrainSettings(**settings)
    return train(source_rows(read_manifest(manifest), chosen), chosen, Runtime(device=device))


def adapt_run(
    run: Run,
    footage: PathLike | Mapping[str, PathLike],
    view: str,
    *,
    window: float | None = None,
    offsets: Sequence[float] | None = None,
    fps: float | None = None,
    device: str = "auto",
    **settings: Any,
) -> Adaptation:
    """Add the camera `view` to `run`, in place, as `pov-prompts adapt` does.

    Args:
        footage: A manifest, or uncut videos that were filmed together, by camera name.
        window: The seconds to cut long footage into; by default, the length of the training clips.
        offsets: When each uncut video starts, in seconds. By default they are synchronised.
        fps: The frame rate of uncut videos that are folders of frames.
        settings: The command's training options, such as `labels=True` or `refine=False`.
    """
    chosen, runtime = AdaptSettings(**settings), Runtime(device=device)
    if isinstance(footage, Mapping):
        windows = windows_of_recordings(run, footage, window=window, offsets=offsets, fps=fps)
        plan = plan_adaptation(run, windows, view, chosen)
    elif offsets is not None or fps is not None:
        raise InputError("offsets= and fps= are for uncut videos. A manifest has columns for them.")
    else:
        plan = plan_adaptation(run, read_manifest(footage), view, chosen, window)
    return apply_plan(run, plan, chosen, runtime)


def evaluate_run(run: Run, manifest: PathLike, *, device: str = "auto") -> dict[str, Any]:
    """Score a manifest's labelled clips. Returns the scores of `pov-prompts evaluate --json`."""
    return evaluate(run, read_manifest(manifest), Runtime(device=device)).scores


def predict_clip(
    run: Run,
    video: PathLike,
    view: str | None = None,
    *,
    top: int = 5,
    fps: float | None = None,
    device: str = "auto",
) -> list[dict[str, Any]]:
    """The `top` likeliest labels of one video, best first, each as `label` and `probability`.

    Without `view`, the joint prompt is used. `fps` is for a folder of frames.
    """
    [result] = predict(run, [Row(Path(video), fps=fps)], Runtime(device=device), view=view, top=top)
    return result["predictions"]


def predict_timeline(
    run: Run,
    footage: PathLike | Mapping[str, PathLike],
    view: str | None = None,
    *,
    window: float | None = None,
    offsets: Sequence[float] | None = None,
    fps: float | None = None,
    idle: bool = True,
    device: str = "auto",
) -> dict[str, Any]:
    """Label what happens when in a long video, as `pov-prompts predict --timeline` does.

    Args:
        footage: One video, or several of one scene by camera name, whose predictions are fused.
        view: The camera of a single video. Without it, the joint prompt is used.
        window: The seconds that an action usually lasts; by default, as in the training clips.
        offsets: When each of several videos starts, in seconds. By default they are synchronised.
        fps: The frame rate of folders of frames.
        idle: Label stretches with almost no motion `(idle)`. Otherwise the model labels them too.

    Returns:
        The first `video`, the `views` used, and `segments` on that video's clock, each with
            `start`, `end`, `label` and `probability`.
    """
    runtime = Runtime(device=device)
    if isinstance(footage, Mapping):
        if view is not None:
            raise InputError("The videos are already named by camera. Leave out view=.")
        return fused_timeline(
            run, footage, runtime, window=window, offsets=offsets, fps=fps, idle=idle
        )
    if offsets is not None:
        raise InputError("offsets= is for several videos, given by camera name.")
    run.model.view_prompts.index(view)  # Refuses an unknown view before any decoding.
    rows = [Row(Path(footage), fps=fps)]
    return predict_timelines(run, rows, runtime, view=view, window=window, idle=idle)[0]
