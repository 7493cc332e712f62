"""The numbers behind the report's figures. The page draws them, so that names stay text."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.manifold import TSNE

MOST_CLASSES = 200
MOST_POINTS = 1_500
PALETTE = (
    "#0072b2", "#e69f00", "#009e73", "#d1342f", "#8e5bd0", "#56c4f0",
    "#7a4a1e", "#f283c0", "#a5c422", "#1b1b5e", "#8b0a50", "#1b4d2a",
)  # fmt: skip
GREY = "#c9ccd1"


class Gain(NamedTuple):
    """A class's top-1 accuracy in percent, before and after."""

    label: str
    clips: int
    before: float
    after: float

    @property
    def points(self) -> float:
        return self.after - self.before


def class_gains(
    truths: Sequence[str], earlier: Sequence[str], predicted: Sequence[str]
) -> list[Gain]:
    """The largest gain first, and then the highest accuracy."""
    before, after = (
        Counter(truth for truth, guess in zip(truths, guesses, strict=True) if truth == guess)
        for guesses in (earlier, predicted)
    )
    gains = [
        Gain(label, clips, 100 * before[label] / clips, 100 * after[label] / clips)
        for label, clips in Counter(truths).items()
    ]
    return sorted(gains, key=lambda gain: (-gain.points, -gain.after, gain.label))


def confusion(truths: Sequence[str], predicted: Sequence[str]) -> dict[str, Any]:
    """Counts by true and predicted class for the commonest classes, and the commonest mistakes."""
    pairs, totals = Counter(zip(truths, predicted, strict=True)), Counter(truths)
    names = sorted({*truths, *predicted}, key=lambda name: (-totals[name], name))
    shown = sorted(names[:MOST_CLASSES])
    return {
        "columns": shown,
        "rows": [(t, totals[t], [pairs[t, p] for p in shown]) for t in shown if totals[t]],
        "left_out": len(names) - len(shown),
        "mistakes": [(t, p, n, totals[t]) for (t, p), n in pairs.most_common() if t != p][:10],
    }


def take_turns(keys: Sequence[Hashable], members: Sequence[int], most: int) -> list[int]:
    """Up to `most` of `members`, at random, with each of their `keys` getting a turn in a round."""
    turns: dict[Hashable, int] = defaultdict(int)
    rounds = {}
    for member in np.random.default_rng(0).permutation(members).tolist():
        rounds[member] = turns[keys[member]]
        turns[keys[member]] += 1
    return sorted(rounds, key=rounds.__getitem__)[:most]


def feature_map(features: np.ndarray, views: Sequence[str]) -> dict[int, list[float]]:
    """t-SNE places from 0 to 1, by clip, for a sample that is even over the views.

    Empty if too few clips differ.
    """
    chosen = take_turns(views, range(len(views)), MOST_POINTS)
    points = features[chosen]
    if len(np.unique(points, axis=0)) < 4 or not np.isfinite(points).all():
        return {}
    start = "pca" if points.shape[1] > 1 else "random"
    perplexity = min(30, (len(points) - 1) / 3)
    places = TSNE(perplexity=perplexity, init=start, random_state=0).fit_transform(points)
    places -= (places.min(0) + places.max(0)) / 2
    return dict(zip(chosen, (0.5 + places / (2 * places.max())).tolist(), strict=True))


def colors(names: Sequence[str]) -> dict[str, str]:
    """A colour for each of the commonest names, as far as colours can be told apart."""
    commonest = [name for name, _ in Counter(names).most_common(len(PALETTE))]
    return dict(zip(sorted(commonest), PALETTE, strict=False))
