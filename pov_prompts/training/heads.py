"""Solving a frozen backbone's classifier in closed form.

Axes: `N` clips, `D` features, `K` classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pov_prompts.training.ridge import Ridge, Standardised, balancing_weights, best_scale

SHARED = 0.5
"""The kernel between clips of different kinds of view is scaled by this, so heads share data."""


class Sample(NamedTuple):
    """One kind of view's `features: [N, D]`, class `shares: [N, K]` and `events: [N]`."""

    features: Tensor
    shares: Tensor
    events: Tensor


class Heads(NamedTuple):
    """For each of `S` kinds: `[S, K, D]`, `[S, K]`, and its features' statistics, `[S, D]`."""

    weights: Tensor
    biases: Tensor
    means: Tensor
    deviations: Tensor


def solve_heads(samples: Sequence[Sample], emphasis: Tensor) -> tuple[Heads, Tensor]:
    """Ridge regression with one head for each kind of view, each standardised by itself.

    The heads have a part in common (Evgeniou and Pontil, 2004), so every kind's clips inform all
    of them. Each head's logits are calibrated on held-out events. Also gives the first sample's
    held-out logits.
    """
    inputs = [Standardised(sample.features, emphasis) for sample in samples]
    rows = torch.cat([one.rows for one in inputs])
    shares, events = (torch.cat([sample[part] for sample in samples]) for part in (1, 2))
    kinds = torch.cat([torch.full((len(one.rows),), n) for n, one in enumerate(inputs)])
    coupling = torch.eye(len(samples)).clamp_min(SHARED)
    ridge = Ridge(rows @ rows.T * coupling[kinds][:, kinds], shares, balancing_weights(shares))
    held_out, heads, scales = ridge.held_out(events), [], []
    for kind, one in enumerate(inputs):
        weight, bias = one.linear(ridge.coefficients * coupling[kind, kinds, None], rows)
        # Where every class has a single event, held-out clips say nothing of the scale.
        scale = max(best_scale(held_out[kinds == kind], shares[kinds == kind]), 4.0)
        heads.append((scale * weight, scale * (bias + ridge.intercept), one.mean, one.deviation))
        scales.append(scale)
    return Heads(*map(torch.stack, zip(*heads, strict=True))), scales[0] * held_out[kinds == 0]


def matching_classes(old_logits: Tensor, labels: Tensor, count: int) -> Tensor:
    """`[K]`: for each of `count` new classes, the old class that means the same, or -1.

    That is one which the old classifier gives to most of the new class's clips, and to a smaller
    share of any other's. Names are not used, since a class may be renamed or redefined.
    """
    said = F.one_hot(old_logits.argmax(1), old_logits.shape[1]).float()
    table = F.normalize(torch.zeros(count, said.shape[1]).index_add_(0, labels, said), p=1)
    share, old = table.max(1)
    return torch.where((share > 0.5) & (table.argmax(0)[old] == torch.arange(count)), old, -1)
