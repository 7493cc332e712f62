"""The paper's ways to adapt, and the baselines that it is compared with."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts.adaptation.evidence import Footage
from pov_prompts.method.losses import entropy, information_maximization_loss
from pov_prompts.model.prompted import PromptedModel, Reading
from pov_prompts.training.loop import Objective
from pov_prompts.training.reading import Chosen, read
from pov_prompts.training.runtime import Runtime


class OnView(Objective):
    """A loss on one view's clips. By default only that view's own parameters train."""

    def __init__(self, model: PromptedModel, view: str) -> None:
        super().__init__()
        self.model, self.view = model.requires_grad_(False), view
        for parameter in self.trained():
            parameter.requires_grad_(True)
        model.own_weights()

    def trained(self) -> Iterable[nn.Parameter]:
        return self.model.view_prompts[self.view].parameters()

    def encode(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        return (*self.model.read(batch["clip"], self.view)[:2], batch["index"])


class Method(OnView):
    """A published method, on the footage's clips with these `indices`."""

    def __init__(
        self,
        model: PromptedModel,
        footage: Footage,
        indices: list[int],
        runtime: Runtime,
        epochs: int,
        diversity: float = 1.0,
    ) -> None:
        super().__init__(model, footage.view)
        self.footage, self.indices, self.runtime = footage, indices, runtime
        self.epochs, self.diversity = epochs, diversity

    def reading(self) -> Reading:
        return read(self.model, Chosen(self.footage.clips, self.indices), self.view, self.runtime)


class InfoMax(Method):
    """The paper's zero-shot stage: confident predictions, spread over the classes."""

    divisible = False

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        return information_maximization_loss(logits, diversity=self.diversity)


class FineTune(Method):
    """The paper's few-shot stage: everything trains."""

    def trained(self) -> Iterable[nn.Parameter]:
        return [*self.model.backbone.parameters(), *super().trained()]

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        labels = [self.footage.labels[self.indices[row]] for row in index.tolist()]
        return F.cross_entropy(logits, index.new_tensor(labels))


class Tent(Method):
    """Wang and others, 2021: the norm layers' scales and shifts lower the entropy."""

    def trained(self) -> Iterable[nn.Parameter]:
        kinds = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.BatchNorm2d, nn.BatchNorm3d)
        norms = (module for module in self.model.backbone.modules() if isinstance(module, kinds))
        return [parameter for norm in norms for parameter in norm.parameters()]

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        return entropy(logits).mean()


def nearest_centroids(features: Tensor, probabilities: Tensor) -> Tensor:
    """Label by cosine to each class's centroid, found from `probabilities` and refined once."""
    features, weights = F.normalize(features), probabilities
    for _ in range(2):
        similarity = features @ F.normalize(weights.T @ features).T
        labels = similarity.masked_fill(weights.sum(0) == 0, -torch.inf).argmax(1)
        weights = F.one_hot(labels, weights.shape[1]).float()
    return labels


class Shot(InfoMax):
    """Liang and others, 2020: all but the head trains, on InfoMax and on clustered labels."""

    LABEL_WEIGHT = 0.3

    def trained(self) -> Iterable[nn.Parameter]:
        head = self.model.host.classifier
        fixed = set() if head is None else set(head.parameters())
        return [p for p in self.model.backbone.parameters() if p not in fixed]

    def start_epoch(self, epoch: int) -> None:
        features, logits, _ = self.reading()
        self.labels = nearest_centroids(features, logits.softmax(1)).to(self.runtime.device)

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        clustered = F.cross_entropy(logits, self.labels[index])
        return super().loss(features, logits, index) + self.LABEL_WEIGHT * clustered


class AaD(Method):
    """Yang and others, 2022: attract each prediction to its neighbours', repel it from the rest."""

    divisible = False
    NEIGHBOURS = 3
    DECAY = 1.0

    def trained(self) -> Iterable[nn.Parameter]:
        return self.model.backbone.parameters()

    def start_epoch(self, epoch: int) -> None:
        features, logits, _ = self.reading()
        self.bank = F.normalize(features).to(self.runtime.device)
        self.predictions = logits.softmax(1).to(self.runtime.device)
        self.progress = float(epoch)

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        p, size = logits.softmax(1), len(self.bank)
        self.bank[index], self.predictions[index] = F.normalize(features.detach()), p.detach()
        similarity = (self.bank[index] @ self.bank.T).scatter(1, index[:, None], -torch.inf)
        near = self.predictions[similarity.topk(min(self.NEIGHBOURS, size - 1)).indices]
        attraction = (p[:, None] * near).sum((1, 2))
        repulsion = (p @ p.T).sum(1) - p.square().sum(1)
        weight = (1 + 10 * self.progress / self.epochs) ** -self.DECAY
        self.progress += len(index) / size
        return (weight * repulsion - attraction).mean()
