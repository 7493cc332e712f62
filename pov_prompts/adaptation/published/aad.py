"""Yang and others, 2022: attract each prediction to its neighbours', repel it from the rest."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts.adaptation.published import PublishedMethod
from pov_prompts.training.tuning import Budget


class Objective(PublishedMethod):
    title, budget = "AaD", Budget(3e-5)
    divisible = False
    neighbours = 3

    def trained(self) -> Iterable[nn.Parameter]:
        return self.model.backbone.parameters()

    def start_epoch(self, epoch: int) -> None:
        features, logits, _ = self.reading()
        self.bank = F.normalize(features).to(self.stages.runtime.device)
        self.predictions = logits.softmax(1).to(self.stages.runtime.device)
        self.progress = float(epoch)

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        p, size = logits.softmax(1), len(self.bank)
        self.bank[index], self.predictions[index] = F.normalize(features.detach()), p.detach()
        similarity = (self.bank[index] @ self.bank.T).scatter(1, index[:, None], -torch.inf)
        near = self.predictions[similarity.topk(min(self.neighbours, size - 1)).indices]
        attraction = (p[:, None] * near).sum((1, 2))
        repulsion = (p @ p.T).sum(1) - p.square().sum(1)
        weight = 1 / (1 + 10 * self.progress / self.budget.epochs(self.stages.tuning, size))
        self.progress += len(index) / size
        return (weight * repulsion - attraction).mean()
