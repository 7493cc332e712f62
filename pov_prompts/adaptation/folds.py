"""Keeping clips that may overlap in time together, when holding out and when shuffling."""

import torch
from torch import Tensor
from torch.nn import functional as F


def stretches(similarities: Tensor, usual: Tensor, groups: Tensor | None) -> Tensor:
    """Number the runs of neighbouring clips, from their `[N, N]` similarities.

    A run goes on while neighbours are more alike than `usual`, within one of `groups`, and for at
    most an eighth of the footage.
    """
    neighbours = similarities.diagonal(1)
    cuts = neighbours <= usual
    for window in torch.arange(len(cuts)).split(max(2, len(cuts) // 16)):
        if len(window) and not cuts[window].any():
            cuts[window[neighbours[window].argmin()]] = True
    return F.pad((cuts if groups is None else cuts | (groups.diff() != 0)).cumsum(0), (1, 0))


def z_score(values: Tensor, groups: Tensor) -> float:
    """The z-score of the sum of `values`, in a sign-flip test over whole groups."""
    sums = groups.bincount(values.double()).double()  # It is of integers if there are no values.
    return (sums.sum() / sums.norm().clamp_min(1e-30)).item()


def relatedness(first: Tensor, second: Tensor, groups: Tensor) -> float:
    """The z-score of the covariance of two `[N, K]` tables, against shuffles of whole groups."""
    first, second = first - first.mean(0), second - second.mean(0)
    products, generator = first @ second.T, torch.Generator().manual_seed(0)
    places = torch.rand(200, int(groups.max()) + 1, generator=generator, device="cpu")[:, groups]
    rows = torch.arange(len(groups), device="cpu")
    shuffled = products[rows, places.argsort(dim=1, stable=True)].sum(1)
    by_shuffling = products.trace() / shuffled.square().mean().sqrt().clamp_min(1e-30)
    return max(by_shuffling.item(), z_score(products.diagonal(), groups))
