"""The paper's few-shot stage: everything trains."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts.adaptation.published import PublishedMethod
from pov_prompts.training.tuning import Budget


class Objective(PublishedMethod):
    title, budget = "POV (all weights)", Budget(1e-4, 2_000, 5, 30)
    needs_labels = prompted = True

    def trained(self) -> Iterable[nn.Parameter]:
        return [*self.model.backbone.parameters(), *super().trained()]

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        labels = [int(self.footage.labels[self.indices[row]]) for row in index.tolist()]
        return F.cross_entropy(logits, index.new_tensor(labels))
