"""Simple baselines, fitted to a model's training videos and scored beside it."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pov_prompts.temporal.clustering import even_indices
from pov_prompts.temporal.config import Config
from pov_prompts.temporal.features.rows import Features
from pov_prompts.temporal.segments import labels_at
from pov_prompts.temporal.tasks.samples import Video

PROBE_ROWS = 8000


class Baselines(nn.Module):
    """A linear probe, a Markov chain and a nearest-mean classifier, stored as buffers.

    Attributes:
        weight, bias: A linear probe from one row of features to background and the actions.
        follows: `follows[a, b]` counts how often action b came after a. Row 0 is a video's start.
        activities: The mean features of each activity.
    """

    weight: Tensor
    bias: Tensor
    follows: Tensor
    activities: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        classes = len(config.actions) + 1
        self.register_buffer("weight", torch.zeros(config.input_size, classes))
        self.register_buffer("bias", torch.zeros(classes))
        self.register_buffer("follows", torch.zeros(classes, classes))
        self.register_buffer("activities", torch.zeros(len(config.activities), config.input_size))

    def fit(self, videos: Sequence[Video], config: Config) -> None:
        rows, labels = [], []
        self.follows.zero_()
        for video in videos:
            features, actions = video.features, config.numbered(video.actions)
            picked = even_indices(len(features.times), PROBE_ROWS // len(videos) + 1).numpy()
            rows.append(features.rows(picked))
            labels.append(torch.from_numpy(labels_at(actions, features.times[picked])))
            for pair in pairwise([0, *(action.label for action in actions)]):
                self.follows[pair] += 1
        for index, name in enumerate(config.activities):
            own = [x.mean(0) for x, v in zip(rows, videos, strict=True) if v.activity == name]
            self.activities[index] = torch.stack(own).mean(0)
        self._fit_probe(torch.cat(rows), torch.cat(labels))

    def _fit_probe(self, x: Tensor, labels: Tensor) -> None:
        """Logistic regression on standardised features, with an L2 penalty of strength 1."""
        mean, scale = x.mean(0), x.std(0, correction=0).clamp(min=1e-6)
        x = (x - mean) / scale
        weight, bias = (torch.zeros(t.shape, requires_grad=True) for t in (self.weight, self.bias))
        optimizer = torch.optim.LBFGS([weight, bias], max_iter=40, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            value = cross_entropy(x @ weight + bias, labels) + weight.square().sum() / (2 * len(x))
            value.backward()
            return value.detach()

        optimizer.step(loss)
        self.weight.copy_(weight.detach() / scale[:, None])
        self.bias.copy_((bias - mean / scale @ weight).detach())

    def probe(self, features: Features) -> Tensor:
        """Class probabilities of each row on its own, `[T, classes]`."""
        return (features.rows() @ self.weight.cpu() + self.bias.cpu()).softmax(1)

    def activity(self, features: Features) -> int:
        """The activity whose mean features are nearest."""
        mean = torch.from_numpy(features.values.mean(0, dtype=np.float32))
        return int((self.activities.cpu() - mean).norm(dim=1).argmin())
