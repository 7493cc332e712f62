"""Standardising a camera's features, so that they look like those that the classifier knows."""

import torch
from torch import Tensor

from pov_prompts.adaptation.evidence import Evidence
from pov_prompts.method.corrections import Alignment
from pov_prompts.method.mixture import MixedHeads
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.ridge import moments

PRIOR_CLIPS = 16
"""Each scale is shrunk towards 1, since few clips give a noisy one: halfway at this many clips."""


def _source_statistics(model: PromptedModel) -> tuple[Tensor, Tensor] | None:
    views = (model.view_prompts[name] for name in model.view_prompts.sources)
    if not (known := [view.statistics for view in views if view.statistics is not None]):
        return None
    variance = torch.stack([one.deviation.square() for one in known]).mean(0)
    return torch.stack([one.mean for one in known]).mean(0).cpu(), variance.sqrt().cpu()


def align(model: PromptedModel, evidence: Evidence) -> Alignment | None:
    """Match the teachers' statistics on the same moments, or else those recorded in training.

    A classifier with heads for simulated views gets the statistics of the kinds of view that this
    camera is most like. None if there is nothing to match.
    """
    features, target = evidence.raw.features, _source_statistics(model)
    if evidence.taught.sum() > 1:
        features = features[evidence.taught]
        target = evidence.teacher_features[evidence.taught].mean(0), evidence.teacher_deviation
    if target is None or not model.host.can_align:
        return None
    (mean, deviation), heads = target, model.host.classifier
    if isinstance(heads, MixedHeads):
        shares = torch.cat(
            [heads.shares(part.to(heads.means)).cpu() for part in features.split(64)]
        )
        means, deviations = heads.means.float().cpu(), heads.deviations.float().cpu()
        ratio = shares.mean(0) @ deviations / deviations[0]
        mean, deviation = shares.mean(0) @ means + ratio * (mean - means[0]), ratio * deviation
    own_mean, own_deviation = moments(features)
    scale = (deviation / own_deviation) ** (len(features) / (len(features) + PRIOR_CLIPS))
    return Alignment(scale, mean - scale * own_mean)
