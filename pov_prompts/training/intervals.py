"""95% intervals of an accuracy and of a paired gain, for clips that may come in groups.

Both are score intervals: Wilson's for an accuracy, and Tango's, which inverts McNemar's test, for a
gain. Clips of one take or person succeed or fail together, so groups widen them. A jackknife that
leaves out one group at a time measures by how much, and Student's t allows for there being few
groups, where a bootstrap would be too narrow. Groups never make an interval narrower.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.training.items import group_numbers

_NORMAL = 1000
"""From this many degrees of freedom, Student's t is taken to be the normal distribution."""


@dataclass(frozen=True)
class Gain:
    """A paired comparison of two sets of predictions for the same clips. Shares are from 0 to 1.

    Attributes:
        before: The top-1 accuracy of the first.
        after: That of the second.
        gain: `after - before`.
        interval: The gain's 95% confidence interval.
        p_value: Two-sided. It is under 0.05 exactly when the interval leaves out 0.
        clips: How many clips were compared.
    """

    before: float
    after: float
    gain: float
    interval: tuple[float, float]
    p_value: float
    clips: int

    def __str__(self) -> str:
        low, high = (f"{100 * end:+.1f}" for end in self.interval)
        return (
            f"{self.before:.1%} to {self.after:.1%} on {self.clips:,} clips: {100 * self.gain:+.1f}"
            f" points (95% interval {low} to {high}, p = {self.p_value:.2g})"
        )


def _tails(t: float, freedom: int) -> float:
    """The chance that Student's t lies further from 0 than `t`, by its finite series."""
    if freedom >= _NORMAL:
        return math.erfc(abs(t) / math.sqrt(2))
    angle, odd = math.atan(abs(t) / math.sqrt(freedom)), freedom % 2
    total, term = 0.0, math.sin(angle) * math.cos(angle) ** odd
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return max(0.0, 1 - ((angle + total) * 2 / math.pi if odd else total))


def _edge(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    """The point between `inside` and `outside` at which `holds` stops being true."""
    for _ in range(50):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return inside


@cache
def _quantile(freedom: int) -> float:
    return _edge(lambda t: _tails(t, freedom) > 0.05, 0.0, 13.0)


def _clustering(values: Tensor, groups: Any) -> tuple[float, int]:
    """The factor by which groups inflate the mean's standard error, and the degrees of freedom."""
    if groups is None:
        return 1.0, _NORMAL
    count, numbers = len(values), group_numbers(groups, len(values))
    sizes, sums = numbers.bincount().double(), numbers.bincount(values)
    if len(sizes) == count:
        return 1.0, _NORMAL
    if len(sizes) == 1 or (values == values[0]).all():
        # The correlation within groups cannot be estimated, so count each group as one clip.
        return math.sqrt(sizes.square().sum() / count), _NORMAL
    left_out = (sums.sum() - sums) / (count - sizes)
    variance = (len(sizes) - 1) * (left_out - values.mean()).square().mean()
    even = round(count**2 / sizes.square().sum().item())  # Uneven groups count as fewer (Kish).
    return math.sqrt(variance / (values.var(correction=0) / count)), max(1, even - 1)


def _critical_value(inflation: float, freedom: int) -> float:
    return max(_quantile(_NORMAL), inflation * _quantile(min(freedom, _NORMAL)))


def _as_hits(hits: Any) -> Tensor:
    values = torch.as_tensor(hits).detach().cpu().double()
    if values.ndim != 1 or not len(values) or not ((values == 0) | (values == 1)).all():
        raise InputError("Hits must be a list or a 1-D tensor, with True or False for each clip.")
    return values


def accuracy_interval(hits: Any, groups: Any = None) -> tuple[float, float]:
    """The 95% interval of the share of `hits: [N]` that are true. `groups` names each one's."""
    values = _as_hits(hits)
    share = values.mean().item()
    weight = _critical_value(*_clustering(values, groups)) ** 2 / len(values)
    centre, half = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    low, high = (centre - half) / (1 + weight), (centre + half) / (1 + weight)
    return min(max(0.0, low), share), max(min(1.0, high), share)


def paired_gain(before: Any, after: Any, groups: Any = None) -> Gain:
    """Test whether one set of predictions is better than another, on the same clips.

    Args:
        before: `[N]`, whether each clip was classified correctly. Folds may be concatenated.
        after: The same for the other model, in the same order.
        groups: Each clip's take or person. Without them, clips count as independent.
    """
    first, second = _as_hits(before), _as_hits(after)
    if (count := len(first)) != len(second):
        raise InputError(f"A paired test needs the same clips, not {count:,} and {len(second):,}.")
    changes = second - first
    won, lost = (int((changes == sign).sum()) for sign in (1, -1))
    inflation, freedom = _clustering(changes, groups)
    if not won + lost:  # Two models that agree on every clip do not differ by group.
        inflation = 1.0

    def statistic(gain: float) -> float:
        """Tango's score statistic, if the true gain is `gain`.

        `losing` is the maximum-likelihood share of clips that go from right to wrong, at that gain.
        """
        b = (2 * count - won + lost) * gain - won - lost
        root = math.sqrt(max(0.0, b * b + 8 * count * lost * gain * (1 - gain)))
        losing = (root - b) / (4 * count)
        variance = count * (2 * losing + gain * (1 - gain))
        return abs(won - lost - count * gain) / math.sqrt(max(variance, 1e-300))

    gain, limit, z = (won - lost) / count, _critical_value(inflation, freedom), statistic(0.0)
    low, high = (_edge(lambda g: statistic(g) <= limit, gain, end) for end in (-1.0, 1.0))
    p_value = max(_tails(z, _NORMAL), _tails(z / max(inflation, 1e-9), freedom))
    return Gain(first.mean().item(), second.mean().item(), gain, (low, high), p_value, count)
