"""Teaching the joint prompt, on simulated views, what the source cameras already know."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from pov_prompts.data.manifest import Row
from pov_prompts.runs.plans import Budget, augmentation, update_rank
from pov_prompts.runs.rows import label_shares
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.training.adaptation import ImitateJointly, Target
from pov_prompts.training.inference import infer
from pov_prompts.training.runtime import Runtime

BUDGET = Budget(5e-3, clips=8_000, most=20)
STRENGTH = 0.5
SIMULATED_SHARE = 0.6
MIN_SCALE = 0.4


def joint_strength(settings: TrainSettings) -> float:
    default = STRENGTH if settings.stage == "all" else 0.0
    return default if settings.joint_update is None else settings.joint_update


def learn_joint_update(
    run: Run,
    rows: Sequence[Row],
    settings: TrainSettings,
    runtime: Runtime,
    checkpoints: Path | None = None,
) -> None:
    """Give `run` a joint update under which turned and squashed clips read as the originals do.

    At full strength it forgets which way is up, which some actions depend on, so it is scaled down.
    """
    if not (strength := joint_strength(settings)):
        return
    if len(rows) > BUDGET.clips:
        rows = random.Random(settings.seed).sample(rows, BUDGET.clips)
    model, plain = run.model, run.clips(rows, cache_bytes=0)
    schedule = BUDGET.schedule(
        settings, len(rows), epochs=settings.view_epochs, learning_rate=BUDGET.learning_rate
    )
    upright = infer(model, plain, run.views_of(rows), runtime)
    classes = label_shares(rows, run.classes, settings.label_smoothing)
    target = Target(
        None,
        plain,
        runtime,
        schedule.epochs,
        upright.probabilities,
        classes=classes,
        features=upright.features,
    )

    torch.manual_seed(settings.seed)
    update = model.view_prompts.add_joint_update(model.host.widths, update_rank(model.host.widths))
    simulated = replace(
        settings, simulated_views=SIMULATED_SHARE, min_scale=min(settings.min_scale, MIN_SCALE)
    )
    clips = run.clips(rows, augmentation=augmentation(simulated, run.classes))
    run.learn("joint update", ImitateJointly(model, target), clips, schedule, runtime, checkpoints)
    for table in update.requires_grad_(False).up:
        table *= strength
