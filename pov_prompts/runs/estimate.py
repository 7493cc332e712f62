"""Saying how long training will take on this machine, before it starts."""

import time

import torch

from pov_prompts.model.prompted import PromptedModel
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.training.placing import place
from pov_prompts.training.runtime import Runtime

FEWEST_PASSES = 500
"""Less work than this is not worth timing."""


@torch.no_grad()
def seconds_a_pass(model: PromptedModel, runtime: Runtime) -> float:
    """The time of one clip's forward pass, from the quicker of two small batches."""
    shape, times = model.preprocessing, []
    assert shape is not None
    count = 2 if runtime.device.type == "cpu" else 8
    clips = torch.zeros(count, shape.num_frames, 3, *shape.size, dtype=torch.uint8)
    place(model, runtime).eval()
    for _ in range(2):
        start = time.perf_counter()
        with runtime.autocast():
            model.features(shape(clips.to(runtime.device))).cpu()
        times.append(time.perf_counter() - start)
    return min(times) / count


def announce(
    model: PromptedModel, runtime: Runtime, passes: float, settings: TrainSettings
) -> None:
    """Say what work worth `passes` forward passes of one clip will take, if that is minutes."""
    if passes < FEWEST_PASSES:
        return
    minutes = passes * seconds_a_pass(model, runtime) / runtime.world / 60
    if minutes >= 90:
        is_quickest = settings.is_frozen and not (settings.epochs or settings.view_epochs)
        quick = "--no-simulate" if is_quickest else "The default recipe"
        runtime.say(
            f"That will take about {minutes / 60:.1f} hours on this machine, and decoding besides. "
            f"{quick} needs only one or two passes over the clips."
        )
    elif minutes >= 1.5:
        runtime.say(
            f"That will take about {minutes:.0f} minutes on this machine, and decoding besides."
        )
