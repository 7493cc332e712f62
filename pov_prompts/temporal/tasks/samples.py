"""Labelled videos, the samples that tasks cut from them, and padded batches of samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pov_prompts.temporal.features.rows import Features
from pov_prompts.temporal.segments import Segment

IGNORE = -100

# "x" is the nodes, [T, C]. Tasks add "spans", [Q, 2] in seconds, and "targets".
Sample = dict[str, Tensor]


@dataclass(frozen=True)
class Video:
    """Features and what is known about them.

    Attributes:
        actions: In time order, each labelled with a name or a `(verb, noun)` pair.
        activity: The whole video's class, if it has one.
        narrations: A sentence embedding for each action, `[Q, E]`.
    """

    features: Features
    actions: list[Segment] = field(default_factory=list)
    activity: str | None = None
    narrations: Tensor | None = None

    def chunks(self, seconds: float) -> list[Video]:
        """Equal parts of at most `seconds`, each timed from 0."""
        whole, parts = self.features, []
        length = whole.end / math.ceil(whole.end / seconds)
        for start in (length * index for index in range(round(whole.end / length))):
            moved = [
                s._replace(start=max(s.start - start, 0), end=min(s.end - start, length))
                for s in self.actions
            ]
            kept = [index for index, s in enumerate(moved) if s.start < s.end]
            features = whole.between(start, start + length)
            narrations = None if self.narrations is None else self.narrations[kept]
            actions = [moved[index] for index in kept]
            parts.append(replace(self, features=features, actions=actions, narrations=narrations))
        return parts


def collate(samples: Sequence[Sample]) -> Sample:
    """Pad along the first axis, whole numbers with `IGNORE`, and add the nodes' `"mask"`."""
    batch = {
        "mask": pad_sequence([torch.ones(len(s["x"]), dtype=torch.bool) for s in samples], True)
    }
    for key, first in samples[0].items():
        padding = 0 if first.is_floating_point() else IGNORE
        batch[key] = pad_sequence([sample[key] for sample in samples], True, padding)
    return batch
