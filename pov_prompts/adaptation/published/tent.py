"""Wang and others, 2021: the norm layers' scales and shifts lower the entropy."""

from collections.abc import Iterable

from torch import Tensor, nn

from pov_prompts.adaptation.published import PublishedMethod
from pov_prompts.method.losses import entropy
from pov_prompts.training.tuning import Budget


class Objective(PublishedMethod):
    title, budget = "Tent", Budget(1e-3)

    def trained(self) -> Iterable[nn.Parameter]:
        kinds = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.BatchNorm2d, nn.BatchNorm3d)
        norms = (module for module in self.model.backbone.modules() if isinstance(module, kinds))
        return [parameter for norm in norms for parameter in norm.parameters()]

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        return entropy(logits).mean()
