"""Training a view's prompts so that its features of a moment match the known cameras'.

It needs no classes, so any classifier that reads the known cameras reads the new one better.
Axes: `N` moments, `D` features.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts.adaptation.check import Check
from pov_prompts.adaptation.evidence import Evidence, Footage, read_own
from pov_prompts.adaptation.variety import training_pairs
from pov_prompts.hosts.layers import Layers
from pov_prompts.method.bottlenecks import Bottleneck, new_bottleneck
from pov_prompts.method.view import View
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.loop import Schedule
from pov_prompts.training.objectives import OnView
from pov_prompts.training.ridge import moments
from pov_prompts.training.stages import Stages
from pov_prompts.training.tuning import Budget, Tuning

BUDGET = Budget(8e-3, clips=1_600, most=16, token_dropout=0.5, batch_size=8)
TEMPERATURE = 0.05


def lacks_classes(check: Check) -> bool:
    return check.missing > 0.2


@cpu_by_default()
def held_out(check: Check) -> Tensor:
    """Marks a fifth of the clips for validation: whole takes, or classes if many are unfilmed."""
    for units in (check.classes * lacks_classes(check), check.takes, check.stretches):
        names, numbers = units.unique(return_inverse=True)
        if len(names) >= 4:
            break
    return torch.randperm(len(names), generator=torch.Generator().manual_seed(0))[numbers] % 5 == 0


def retrieval(evidence: Evidence, rows: Tensor) -> Tensor:
    """For each of `rows`, the rank of its own moment among those rows' teachers. 1 is best."""
    features, targets = evidence.raw.features[rows], evidence.teacher_features[rows]
    mean, deviation = moments(features)
    targets = F.normalize((targets - targets.mean(0)) / evidence.teacher_deviation)
    similarities = ((features - mean) / deviation) @ targets.T
    return (similarities >= similarities.diagonal()[:, None]).sum(1)


class Matching(OnView):
    """InfoNCE: among all the moments, a clip's features must pick out the teachers' of its own."""

    divisible = False
    targets: Tensor
    deviation: Tensor

    def __init__(
        self, model: PromptedModel, view: str, targets: Tensor, deviation: Tensor, example: Tensor
    ) -> None:
        super().__init__(model, view)
        self.register_buffer("deviation", deviation)
        self.register_buffer("targets", targets / deviation)
        host, trace = model.host, list[Tensor]()
        with torch.no_grad():
            Layers()(host, *host.embed(example[None].to(model.view_prompts.device)), trace=trace)
        self.sizes = [tokens.float().std(-1).median().item() for tokens in trace[:1] + trace[:-1]]

    def parameter_groups(self, schedule: Schedule) -> list[dict[str, Any]]:
        """Learning rates follow the size of each layer's tokens, which differs greatly by model."""
        view, rate = self.model.view_prompts[self.view], schedule.learning_rate
        groups = [
            {"params": [t], "lr": 10 * rate * self.sizes[int(n)]} for n, t in view.tokens.items()
        ]
        if view.bottleneck is not None:
            groups.append({"params": list(view.bottleneck.down), "lr": rate / 3})
            ups = zip(view.bottleneck.up, self.sizes, strict=True)
            groups += [{"params": [up], "lr": rate * size} for up, size in ups]
        return groups

    def encode(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        return self.model.read_raw(batch["clip"], self.view).features, batch["index"]

    def loss(self, features: Tensor, index: Tensor) -> Tensor:
        """Both sides are centred on the batch, since the alignment removes any constant shift."""
        own = F.normalize((features - features.mean(0)) / self.deviation)
        theirs = F.normalize(self.targets - self.targets[index].mean(0))
        return F.cross_entropy(own @ theirs.T / TEMPERATURE, index)


def warm_start(model: PromptedModel, tuning: Tuning) -> Bottleneck | None:
    """A copy of the model's warm start, if it has one that these settings allow."""
    warm = model.view_prompts.starter
    if warm is None or tuning.starter is False or tuning.rank not in (None, warm.rank):
        return None
    return copy.deepcopy(warm)


def train_prompts(
    model: PromptedModel, footage: Footage, evidence: Evidence, rows: Tensor, stages: Stages
) -> tuple[View, Evidence] | None:
    """A copy of the view with prompts trained on `rows`, and the clips' features under them.

    None if the view can have no prompts. The model is left as it was.
    """
    prompts, name, tuning = model.view_prompts, footage.view, stages.tuning
    current, view = prompts[name], copy.deepcopy(prompts[name])
    view.alignment = view.head = None
    if view.bottleneck is None and model.host.widths and tuning.rank != 0:
        view.bottleneck = warm_start(model, tuning)
        if view.bottleneck is None:
            with stages.runtime.seeded(tuning.seed):
                view.bottleneck = new_bottleneck(model.host.widths, tuning.rank)
    if not list(view.parameters()):
        return None
    clips, targets = training_pairs(model, footage, evidence, rows, stages.runtime)
    prompts[name], example = view, footage.clips[clips.indices[0]]
    try:
        objective = Matching(model, name, targets, evidence.teacher_deviation, example)
        stages.learn(f"{name}: prompts", objective, clips, BUDGET)
        raw = read_own(model, footage, evidence.indices, stages.runtime)
    finally:
        prompts[name] = current
    return view, replace(evidence, raw=raw)
