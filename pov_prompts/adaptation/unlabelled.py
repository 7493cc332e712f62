"""Adapting with no labels and no teachers. Axes: `N` clips, `K` classes.

A new camera adds a bias to the logits, but so does footage that is mostly of a few classes. The two
are told apart by fitting the logits as one peak at the clip's class, plus that bias, plus noise.
"""

import torch
from torch import Tensor

from pov_prompts.adaptation.evidence import Evidence
from pov_prompts.adaptation.targets import centred, effective_classes, evened, sharpened
from pov_prompts.method.corrections import ViewHead
from pov_prompts.training.ridge import Ridge


def _peak(logits: Tensor) -> Tensor:
    """The mean cosine between each clip's logits and the nearest one-hot vector."""
    return (logits.amax(1) / logits.norm(dim=1).clamp_min(1e-9)).mean()


def camera_bias(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The bias `[K]` and each clip's class probabilities, by expectation maximisation."""
    logits, (count, classes) = centred(logits), logits.shape
    mean = logits.mean(0)
    # If the logits stay peaked once their mean is removed, that mean is the camera's bias.
    # Otherwise a high mean logit may only show that its class is frequent.
    is_varied = _peak(logits - mean) > 0.95 * _peak(logits)
    bias = mean * is_varied
    p = sharpened(logits - bias).softmax(1)
    for _ in range(30):
        height = (((logits - bias) * centred(p)).sum(1).mean() / (1 - 1 / classes)).clamp_min(1e-9)
        unexplained = (logits - bias).square().sum(1).mean() - height**2 * (1 - 1 / classes)
        variance = (unexplained / (classes - 1)).clamp_min(1e-4 * height**2)
        bias = (logits - height * p).mean(0)
        bias = bias - bias.median()
        bias = centred(bias if is_varied else bias.clamp(max=2 * bias.abs().median()))
        bias = bias * (1 - variance / count / bias.square().mean().clamp_min(1e-30)).clamp_min(0)
        p = ((logits - bias) * height / variance + (p.sum(0) + 0.5).log()).softmax(1)
    return bias, p


def self_trained(evidence: Evidence, current: Tensor, aligned: Tensor) -> ViewHead | None:
    """A head that removes the camera's bias from `aligned`, and adds a fit to pseudo-labels.

    None if the clips are too few, or seem to be of too few classes, to show the bias.
    """
    count = current.shape[1]
    shift = current.mean(0) - aligned.mean(0)  # Aligning also removed the class prior.
    bias, p = camera_bias(aligned + shift)
    variety = effective_classes(p)
    if len(p) < count or variety < min(max(3, count**0.5), 0.8 * count):
        return None
    logits = centred(aligned + shift - bias)
    # Pseudo-labels favour the filmed classes, so their weight falls as fewer classes are filmed.
    weight = 4 * logits.amax(1).mean() * (variety / count) ** 2
    targets = evened(sharpened(logits))
    ridge = Ridge(evidence.inputs.gram, weight * targets, None, 0.3)
    matrix, offset = evidence.inputs.linear(ridge.coefficients)
    return ViewHead(matrix, offset + shift - bias, torch.ones(()))
