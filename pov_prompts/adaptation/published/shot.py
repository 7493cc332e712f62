"""Liang and others, 2020: all but the head trains, on InfoMax and on clustered labels."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts.adaptation.published import PublishedMethod
from pov_prompts.method.losses import information_maximization_loss
from pov_prompts.training.tuning import Budget


def nearest_centroids(features: Tensor, probabilities: Tensor) -> Tensor:
    """Label by cosine to each class's centroid, found from `probabilities` and refined once."""
    features, weights = F.normalize(features), probabilities
    for _ in range(2):
        similarity = features @ F.normalize(weights.T @ features).T
        labels = similarity.masked_fill(weights.sum(0) == 0, -torch.inf).argmax(1)
        weights = F.one_hot(labels, weights.shape[1]).float()
    return labels


class Objective(PublishedMethod):
    title, budget, divisible = "SHOT", Budget(3e-5), False

    def trained(self) -> Iterable[nn.Parameter]:
        head = self.model.host.classifier
        fixed = set() if head is None else set(head.parameters())
        return [p for p in self.model.backbone.parameters() if p not in fixed]

    def start_epoch(self, epoch: int) -> None:
        features, logits, _ = self.reading()
        self.labels = nearest_centroids(features, logits.softmax(1)).to(self.stages.runtime.device)

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        clustered = F.cross_entropy(logits, self.labels[index])
        return (
            information_maximization_loss(logits, diversity=self.stages.tuning.diversity)
            + 0.3 * clustered
        )
