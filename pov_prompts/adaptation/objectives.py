"""The ways to adapt to a new camera. Each sees that camera's clips, through its view."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts.adaptation.guard import is_sure
from pov_prompts.data.dataset import ClipDataset
from pov_prompts.method.losses import entropy, information_maximization_loss
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.inference import Outputs, infer, model_input
from pov_prompts.training.loop import Objective
from pov_prompts.training.objectives import Batch
from pov_prompts.training.runtime import Runtime


@dataclass
class Target:
    """The camera to adapt to.

    Attributes:
        clips: Its clips with no augmentation, in the order of those that training sees.
        start: `[N, K]`, the probabilities before adapting.
        diversity: The weight of the pull towards even classes.
        classes: `[N, K]`, what each clip should be classed as, if that is known.
        features: `[N, D]`, what each clip's features should point at, if that is known.
        familiarity: From 0 to 1, how far `start` can be trusted.
    """

    view: str
    clips: ClipDataset
    runtime: Runtime
    epochs: int
    start: Tensor
    diversity: float = 1.0
    classes: Tensor | None = None
    features: Tensor | None = None
    familiarity: float = 0.0

    def outputs(self, model: PromptedModel) -> Outputs:
        return infer(model, self.clips, [self.view] * len(self.clips), self.runtime)


class Adaptation(Objective):
    """By default the new view's own parameters train, so no other view's predictions change."""

    def __init__(self, model: PromptedModel, target: Target) -> None:
        super().__init__()
        self.model, self.target = model.requires_grad_(False), target
        for parameter in self.trained():
            parameter.requires_grad_(True)

    def trained(self) -> Iterable[nn.Parameter]:
        prompts = self.model.view_prompts
        return [
            p for part in filter(None, (prompts.tokens, prompts.updates)) for p in part.parameters()
        ]

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        clips = model_input(self.model, batch["clip"])
        features, logits = self.model.features_and_logits(clips, self.target.view)
        with torch.autocast(features.device.type, enabled=False):
            return self.loss(features, logits, batch["index"])


class InfoMax(Adaptation):
    """The paper's zero-shot stage: confident predictions, spread over the classes."""

    divisible = False

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        return information_maximization_loss(logits, diversity=self.target.diversity)


class AnchoredInfoMax(InfoMax):
    """InfoMax that holds on to what the model already got right.

    Plain InfoMax spreads clips evenly over the classes, which does harm when the footage is uneven.
    As far as the camera looks familiar, confident predictions keep their class here, and the
    model's own class shares take the place of even ones.
    """

    def __init__(self, model: PromptedModel, target: Target) -> None:
        super().__init__(model, target)
        start = target.start.to(target.runtime.device)
        trust, shares = target.familiarity, start.mean(0)
        self.anchors, self.sure = start.argmax(1), trust * is_sure(start)
        self.prior = trust * shares + (1 - trust) / len(shares)

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        drift = F.cross_entropy(logits, self.anchors[index], reduction="none") * self.sure[index]
        weight = self.target.diversity
        return (
            information_maximization_loss(logits, diversity=weight, prior=self.prior) + drift.mean()
        )


class Distillation(Adaptation):
    """Match given predictions, which are labels or other cameras' outputs, and their features."""

    FEATURE_WEIGHT = 4.0

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        target, index = self.target, index.cpu()
        assert target.classes is not None
        loss = F.cross_entropy(logits, target.classes[index].to(logits))
        if target.features is None:
            return loss
        apart = 1 - F.cosine_similarity(features, target.features[index].to(features))
        return loss + self.FEATURE_WEIGHT * apart.mean()


class DistilIntoBottleneck(Distillation):
    """The view's tokens stay the joint prompt, so that its update suits any view that begins so."""

    def trained(self) -> Iterable[nn.Parameter]:
        update = self.model.view_prompts.updates
        return [] if update is None else update.parameters()


class FineTune(Distillation):
    """The paper's few-shot stage: everything trains."""

    def trained(self) -> Iterable[nn.Parameter]:
        return [*self.model.backbone.parameters(), *super().trained()]


class Tent(Adaptation):
    """Wang and others, 2021: the norm layers' scales and shifts lower the entropy."""

    def trained(self) -> Iterable[nn.Parameter]:
        norms = (
            m for m in self.model.backbone.modules() if isinstance(m, nn.LayerNorm | nn.RMSNorm)
        )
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
        outputs = self.target.outputs(self.model)
        labels = nearest_centroids(outputs.features, outputs.probabilities)
        self.labels = labels.to(self.target.runtime.device)

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        clustered = F.cross_entropy(logits, self.labels[index])
        return super().loss(features, logits, index) + self.LABEL_WEIGHT * clustered


class AaD(Adaptation):
    """Yang and others, 2022: attract each prediction to its neighbours', repel it from the rest."""

    divisible = False
    NEIGHBOURS = 3
    DECAY = 1.0

    def trained(self) -> Iterable[nn.Parameter]:
        return self.model.backbone.parameters()

    def start_epoch(self, epoch: int) -> None:
        outputs, device = self.target.outputs(self.model), self.target.runtime.device
        self.bank = F.normalize(outputs.features).to(device)
        self.predictions = outputs.probabilities.to(device)
        self.progress = float(epoch)

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        p, size = logits.softmax(1), len(self.bank)
        self.bank[index], self.predictions[index] = F.normalize(features.detach()), p.detach()
        similarity = (self.bank[index] @ self.bank.T).scatter(1, index[:, None], -torch.inf)
        near = self.predictions[similarity.topk(min(self.NEIGHBOURS, size - 1)).indices]
        attraction = (p[:, None] * near).sum((1, 2))
        repulsion = (p @ p.T).sum(1) - p.square().sum(1)
        weight = (1 + 10 * self.progress / self.target.epochs) ** -self.DECAY
        self.progress += len(index) / size
        return (weight * repulsion - attraction).mean()
