"""The warm start: a bottleneck adapter learned on simulated views, from which new ones begin."""

import random
from collections.abc import Sequence
from dataclasses import replace

from torch.nn import functional as F

from pov_prompts.adaptation.distillation import IntoBottleneck, default_rank
from pov_prompts.data.manifest import Row
from pov_prompts.runs.rows import label_ids
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.training.reading import Chosen, read
from pov_prompts.training.stages import Stages
from pov_prompts.training.tuning import Budget

BUDGET = Budget(5e-3, clips=8_000, most=20, token_dropout=0.5)
SIMULATED_SHARE = 0.6
MIN_SCALE = 0.4


def learn_warm_start(
    run: Run, rows: Sequence[Row], settings: TrainSettings, stages: Stages
) -> None:
    """Learn a bottleneck under which turned and squashed clips read as the originals do."""
    if len(rows) > BUDGET.clips:
        rows = random.Random(settings.seed).sample(rows, BUDGET.clips)
    model, every = run.model, range(len(rows))
    views = [view or model.views[0] for view in run.views_of(rows)]
    upright = read(model, Chosen(run.inputs(rows, cache_bytes=0), every), views, stages.runtime)
    shares = F.one_hot(label_ids(rows, run.classes), len(run.classes)).float()
    view = max(model.views, key=len) + ", simulated"
    with stages.runtime.seeded(settings.seed):
        model.add_view(view, rank=default_rank(model))
    simulated = replace(
        settings, simulated_views=SIMULATED_SHARE, min_scale=min(settings.min_scale, MIN_SCALE)
    )
    clips = Chosen(run.inputs(rows, augmentation=run.augmentation(simulated)), every)
    stages.learn("warm start", IntoBottleneck(model, view, shares, upright.features), clips, BUDGET)
    bottleneck = model.view_prompts[view].bottleneck
    assert bottleneck is not None
    model.view_prompts.starter = bottleneck.requires_grad_(False)
    model.drop_view(view)
