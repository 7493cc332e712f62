"""Estimating each clip's class shares from noisy logits. Axes: `N` clips, `K` classes."""

import torch
from torch import Tensor
from torch.nn import functional as F

NEIGHBOURS = 3
SPREAD = 0.5
"""The share of a clip's logits that comes from its neighbours."""

SHARPNESS = 14.0
"""How far a typical clip's best class is put above its average one, in logits."""


def coverage(classes: Tensor, count: int) -> float:
    """The effective number of classes among `classes: [N]`, as a share of all `count`."""
    return torch.special.entr(classes.bincount() / len(classes)).sum().exp().item() / count


def sharpened(logits: Tensor) -> Tensor:
    """Centred, and on one scale for every model, however sure of itself it is."""
    centred = logits - logits.mean(1, keepdim=True)
    return centred * SHARPNESS / centred.amax(1).mean().clamp_min(1e-9)


def spread(logits: Tensor, similarities: Tensor) -> Tensor:
    """Mix each clip's logits with those of its nearest neighbours (Zhou and others, 2003)."""
    apart = similarities.clone().fill_diagonal_(0)
    nearness, nearest = apart.topk(min(NEIGHBOURS, len(apart)))
    links = torch.zeros_like(apart).scatter_(1, nearest, nearness.clamp_min(0))
    links = links + links.T
    scale = links.sum(1).clamp_min(1e-6).rsqrt()
    system = torch.eye(len(links)) - SPREAD * links * scale * scale[:, None]
    return torch.linalg.solve(system, (1 - SPREAD) * logits)


def evened(logits: Tensor, evenness: float) -> Tensor:
    """Class shares whose totals are moved towards equal ones, by Sinkhorn's iteration.

    An `evenness` of 0 keeps the totals, and 1 makes them equal.
    """
    log_shares = logits.log_softmax(1)
    wanted = (1 - evenness) * log_shares.logsumexp(0)
    for _ in range(30):
        log_shares = (log_shares + wanted - log_shares.logsumexp(0)).log_softmax(1)
    return log_shares.exp()


def estimated(logits: Tensor, labels: Tensor, similarities: Tensor) -> Tensor:
    """Class shares from `sharpened` logits, of which the rows with a label of 0 or more are sure.

    Classes are evened only as far as they are even already, so uneven footage stays so.
    """
    count, labelled = logits.shape[1], (labels >= 0)[:, None]
    exact = F.one_hot(labels.clamp_min(0), count).float()
    sure = 2 * SHARPNESS * (exact - 1 / count)
    logits = torch.where(labelled, sure, logits)
    mixed = torch.where(labelled, sure, spread(logits, similarities))
    return torch.where(labelled, exact, evened(mixed, coverage(logits.argmax(1), count) ** 2))
