"""Anticipating actions from the order in which the training videos did them.

A "script" is one training video's sequence of actions. A new video is modelled as following one
script, and sometimes "straying": jumping to another occurrence of its current action, in any
script. If it strayed at every action, this would be a first-order Markov chain.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

STRAYING = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)
HELD_OUT, HELD_OUT_ACTIONS = 20, 50
# The assumed rate of each kind of recognition error: missed, spurious and mislabelled actions.
MISTAKES = 0.1
DRAWS = 200


class Scripts:
    """A hidden Markov model with a state for each position in `scripts` (action ids from 1).

    Each script gets a start state with action 0, for a video in which nothing has happened yet. A
    "belief" is a distribution over the states, for the action that was done last.
    """

    def __init__(self, scripts: Sequence[Sequence[int]], num_actions: int) -> None:
        self.actions = np.concatenate([[0, *script] for script in scripts]).astype(int)
        self.owners = np.cumsum(self.actions == 0)
        self.size = num_actions + 1
        self.open = np.r_[self.actions[1:] > 0, False]  # Whether an action follows.

    @cached_property
    def straying(self) -> float:
        """The probability of straying that gives the best leave-one-script-out likelihood."""
        count = self.owners[-1]
        scores = np.zeros(len(STRAYING))
        for owner in range(1, count + 1, -(-count // HELD_OUT)):
            allowed = self.open & (self.owners != owner)
            for index, straying in enumerate(STRAYING if allowed.any() else ()):
                belief = self._start(allowed)
                for action in self.actions[self.owners == owner][1:HELD_OUT_ACTIONS]:
                    moved = self._advance(belief, straying, allowed)
                    belief = moved * np.where(self.actions == action, 1, 1e-4)
                    scores[index] += np.log(belief.sum())
                    belief /= belief.sum()
        return STRAYING[scores.argmax()]

    def _start(self, allowed: NDArray) -> NDArray:
        starts = allowed & (self.actions == 0)
        return starts / starts.sum()

    def _advance(self, belief: NDArray, straying: float, allowed: NDArray) -> NDArray:
        """The belief one action later. From a script's end, a video can only stray."""
        kept = belief * allowed * (1 - straying)
        strayed = np.bincount(self.actions, belief - kept, self.size)
        places = np.bincount(self.actions, allowed, self.size)
        anywhere = strayed[places == 0].sum() / allowed.sum()
        moved = kept + allowed * ((strayed / places.clip(min=1))[self.actions] + anywhere)
        return np.r_[0, moved[:-1]]

    def locate(self, seen: NDArray) -> NDArray:
        """The belief after observing `seen: [N, actions + 1]`, N actions' class probabilities."""
        belief = self._start(self.open)
        for chances in seen:
            once = self._advance(belief, self.straying, self.open)
            twice = self._advance(once, self.straying, self.open)
            lost = MISTAKES**2 / len(belief)
            fit = (1 - MISTAKES) * chances[self.actions] + MISTAKES / self.size
            belief = (once + MISTAKES * twice + lost) * fit + MISTAKES * belief / self.size
            belief /= belief.sum()
        return belief

    def draw(self, belief: NDArray, length: int, rng: np.random.Generator) -> NDArray:
        """Sample `[DRAWS, length]` future actions, assuming that the video has not ended."""
        belief = belief * np.where(self.open, 1, self.straying)
        places = rng.choice(len(belief), DRAWS, p=belief / belief.sum())
        targets = np.flatnonzero(self.open)
        targets = targets[self.actions[targets].argsort(kind="stable")]
        bounds = self.actions[targets].searchsorted(np.arange(self.size + 1))
        futures = []
        for _ in range(length):
            low, high = bounds[self.actions[places]], bounds[self.actions[places] + 1]
            low, high = np.where(low < high, low, 0), np.where(low < high, high, len(targets))
            stays = self.open[places] & (rng.random(DRAWS) >= self.straying)
            places = np.where(stays, places, targets[rng.integers(low, high)]) + 1
            futures.append(self.actions[places])
        return np.stack(futures, 1)


def representatives(futures: NDArray, count: int) -> NDArray:
    """Greedy k-medoids: the `count` of `futures: [N, Z]` nearest to the rest by edit distance."""
    distinct, weights = np.unique(futures, axis=0, return_counts=True)
    size, length = distinct.shape
    index = np.arange(length + 1)[:, None, None]
    row = np.broadcast_to(index, (length + 1, size, size))
    for column in distinct.T:  # Levenshtein's recursion, for all pairs at once.
        differs = distinct.T[:, None] != column[:, None]
        row = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + differs)])
        row = np.minimum.accumulate(row - index) + index
    nearest, chosen = np.full(size, length), []
    for _ in range(count):
        chosen.append((np.minimum(row[-1], nearest) @ weights).argmin())
        nearest = np.minimum(nearest, row[-1][chosen[-1]])
    return distinct[chosen]
