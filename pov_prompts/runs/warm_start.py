"""The starter: an update learned on simulated views, from which a strange camera's own begins."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from pov_prompts.adaptation.objectives import DistilIntoBottleneck, Target
from pov_prompts.data.manifest import Row
from pov_prompts.runs.defaults import Budget, augmentation, update_rank
from pov_prompts.runs.rows import label_shares
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.training.inference import infer
from pov_prompts.training.runtime import Runtime

BUDGET = Budget(5e-3, clips=8_000, most=20)
SIMULATED_SHARE = 0.6
MIN_SCALE = 0.4


def learn_warm_start(
    run: Run,
    rows: Sequence[Row],
    settings: TrainSettings,
    runtime: Runtime,
    checkpoints: Path | None = None,
) -> None:
    """Learn an update under which turned and squashed clips read as the originals do."""
    if not (settings.stage == "all" if settings.starter is None else settings.starter):
        return
    if len(rows) > BUDGET.clips:
        rows = random.Random(settings.seed).sample(rows, BUDGET.clips)
    schedule = BUDGET.schedule(
        settings, len(rows), epochs=settings.view_epochs, learning_rate=BUDGET.learning_rate
    )
    model, plain = run.model, run.clips(rows, cache_bytes=0)
    upright = infer(model, plain, run.views_of(rows), runtime)
    view = max(model.views, key=len) + ", simulated"
    target = Target(view, plain, runtime, schedule.epochs, upright.probabilities)
    target.classes = label_shares(rows, run.classes, settings.label_smoothing)
    target.features = upright.features

    torch.manual_seed(settings.seed)
    model.add_view(view, rank=update_rank(model.host.widths))
    simulated = replace(
        settings, simulated_views=SIMULATED_SHARE, min_scale=min(settings.min_scale, MIN_SCALE)
    )
    clips = run.clips(rows, augmentation=augmentation(simulated, run.classes))
    run.learn("starter", DistilIntoBottleneck(model, target), clips, schedule, runtime, checkpoints)
    model.view_prompts.keep_as_warm_start(view)
