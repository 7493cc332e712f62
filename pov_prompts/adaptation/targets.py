"""Estimating each clip's class probabilities from noisy logits. Axes: `N` clips, `K` classes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from pov_prompts.adaptation.evidence import Evidence
from pov_prompts.training.items import UNLABELLED

SHARPNESS = 3.0
"""Logits are rescaled to this standard deviation before a softmax makes pseudo-labels of them."""


def effective_classes(probabilities: Tensor) -> float:
    """The perplexity of the mean of `[N, K]`: about how many classes the clips are spread over."""
    return torch.special.entr(probabilities.mean(0)).sum().exp().item()


def centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(-1, keepdim=True)


def sharpened(logits: Tensor) -> Tensor:
    logits = centred(logits)
    return SHARPNESS * logits / logits.square().mean().sqrt().clamp_min(1e-9)


def with_labels(probabilities: Tensor, labels: Tensor) -> Tensor:
    exact = F.one_hot(labels.clamp_min(0), probabilities.shape[1]).float()
    return torch.where(labels[:, None] == UNLABELLED, probabilities, exact)


def first_targets(evidence: Evidence) -> Tensor:
    """For the rows that have one, the label or else the teachers' probabilities."""
    known = evidence.known
    taught = sharpened(evidence.teacher_outputs[known] * evidence.taught[known, None])
    return with_labels(taught.softmax(1), evidence.labels[known])


def evened(logits: Tensor) -> Tensor:
    """Probabilities whose class totals are moved towards equal ones, by Sinkhorn's iteration.

    They move only as far as the classes are even already, so lopsided footage stays lopsided.
    """
    log_p, count = logits.log_softmax(1), logits.shape[1]
    evenness = (effective_classes(F.one_hot(logits.argmax(1), count).float()) / count) ** 2
    wanted = (1 - evenness) * log_p.logsumexp(0)
    for _ in range(20):
        log_p = (log_p + wanted - log_p.logsumexp(0)).log_softmax(1)
    return log_p.exp()
