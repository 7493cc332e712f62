"""The training data set: chunks of videos, with their features augmented against overfitting."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pov_prompts.temporal.features.rows import Features
from pov_prompts.temporal.graph import smooth
from pov_prompts.temporal.models.model import TemporalModel
from pov_prompts.temporal.tasks.samples import Sample, Video, collate

CHUNK_NODES = 1024
SAMPLES_PER_CHUNK = 8
DIRECTIONS = 64


class Chunks:
    """Each item maps every task of `model` to the samples that it cuts from one chunk.

    If the extractor was trained on these videos, their features are much cleaner than a new
    video's, and a model would learn to trust them too much. So `augment` changes their speed, mixes
    in another chunk, and adds noise along the directions in which features vary.
    """

    def __init__(self, model: TemporalModel, videos: Sequence[Video], augment: bool) -> None:
        seconds = CHUNK_NODES * model.config.node_seconds
        self.model, self.augment = model, augment
        self.chunks = [chunk for video in videos for chunk in video.chunks(seconds)]
        self.nodes = [model.nodes(chunk.features) for chunk in self.chunks]

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, index: int) -> dict[str, list[Sample]]:
        chunk, x = self.chunks[index], self.nodes[index]
        if self.augment:
            chunk = _stretched(chunk, math.exp(0.6 * torch.rand(()).item() - 0.3))
            x = self._disturbed(self.model.nodes(chunk.features))
        item = {}
        for name in self.model.config.tasks:
            samples = self.model.task(name).samples(x, chunk)
            item[name] = [samples[i] for i in torch.randperm(len(samples))[:SAMPLES_PER_CHUNK]]
        return item

    def _disturbed(self, x: Tensor) -> Tensor:
        other, *donors = (self.nodes[i] for i in torch.randint(len(self), (9,)).tolist())
        other = other[(torch.arange(len(x)) + torch.randint(len(other), ())) % len(other)]
        x = x.lerp(other, (0.25 + 0.15 * _drift(len(x), 1)).clamp(0, 1))
        directions = torch.cat([d[torch.randint(len(d), (DIRECTIONS // 8,))] for d in donors])
        amounts = _drift(len(x), DIRECTIONS) + 0.7 * torch.randn(DIRECTIONS)
        return x + 0.7 * amounts @ directions / DIRECTIONS**0.5 + 0.5 * torch.randn_like(x)


def _drift(length: int, channels: int) -> Tensor:
    """Noise of about unit variance that changes over a few nodes."""
    sigma = 2.0
    return smooth(torch.randn(length, channels), sigma) * (2 * sigma * math.pi**0.5) ** 0.5


def _stretched(video: Video, factor: float) -> Video:
    old = video.features
    features = Features(old.values, old.times * factor, old.start * factor, old.end * factor)
    actions = [a._replace(start=a.start * factor, end=a.end * factor) for a in video.actions]
    return replace(video, features=features, actions=actions)


def collate_tasks(items: list[dict[str, list[Sample]]]) -> dict[str, Sample]:
    """One batch for each task that has a sample."""
    pooled = {name: [sample for item in items for sample in item[name]] for name in items[0]}
    return {name: collate(samples) for name, samples in pooled.items() if samples}
