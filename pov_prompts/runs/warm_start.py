"""The warm start: a bottleneck adapter learned on simulated views, from which new ones begin."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts.data.manifest import Row
from pov_prompts.method.bottlenecks import new_bottleneck
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.runs.rows import label_ids
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.training.objectives import OnView
from pov_prompts.training.reading import Chosen, read
from pov_prompts.training.stages import Stages
from pov_prompts.training.tuning import Budget

BUDGET = Budget(5e-3, clips=8_000, most=20, token_dropout=0.5)
SIMULATED_SHARE = 0.6
MIN_SCALE = 0.4


class AsUpright(OnView):
    """The view's bottleneck learns to give each clip's label, and the features of the original."""

    labels: Tensor
    features: Tensor

    def __init__(self, model: PromptedModel, view: str, labels: Tensor, features: Tensor) -> None:
        super().__init__(model, view)
        self.register_buffer("labels", labels)
        self.register_buffer("features", features)

    def trained(self) -> Iterable[nn.Parameter]:
        """Its tokens stay the joint prompt, so the bottleneck suits any view that begins so."""
        bottleneck = self.model.view_prompts[self.view].bottleneck
        return [] if bottleneck is None else bottleneck.parameters()

    def loss(self, features: Tensor, outputs: Tensor, index: Tensor) -> Tensor:
        apart = 1 - F.cosine_similarity(features, self.features[index]).mean()
        return F.cross_entropy(outputs, self.labels[index], label_smoothing=0.1) + 4 * apart


def learn_warm_start(
    run: Run, rows: Sequence[Row], settings: TrainSettings, stages: Stages
) -> None:
    """Train a bottleneck adapter to give rotated and squashed clips their originals' features."""
    if len(rows) > BUDGET.clips:
        rows = random.Random(settings.seed).sample(rows, BUDGET.clips)
    model, every = run.model, range(len(rows))
    views = [view or model.views[0] for view in run.views_of(rows)]
    upright = read(model, Chosen(run.inputs(rows, cache_bytes=0), every), views, stages.runtime)
    view = max(model.views, key=len) + ", simulated"
    with stages.runtime.seeded(settings.seed):
        model.add_view(view)
        bottleneck = model.view_prompts[view].bottleneck = new_bottleneck(model.host.widths, None)
    simulated = replace(
        settings, simulated_views=SIMULATED_SHARE, min_scale=min(settings.min_scale, MIN_SCALE)
    )
    clips = Chosen(run.inputs(rows, augmentation=run.augmentation(simulated)), every)
    objective = AsUpright(model, view, label_ids(rows, run.classes), upright.features)
    stages.learn("warm start", objective, clips, BUDGET)
    model.view_prompts.starter = bottleneck.requires_grad_(False)
    model.drop_view(view)
