"""A classifier with a linear head for each kind of view, which mixes them to suit each clip.

Axes: `B` clips, `D` features, `K` classes, `S` kinds of view.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SHARPNESS = 20.0
"""The inverse temperature of the softmax over each kind's mean log-likelihood per feature."""


class MixedHeads(nn.Linear):
    """`weight` and `bias` serve the source cameras. The other heads are for simulated views.

    Attributes:
        means: `[S, D]`, of each kind's features. The source cameras come first.
        deviations: `[S, D]`, their standard deviations.
        emphasis: `[D]`, how much each feature counts in telling the kinds apart.
        other_weights: `[S - 1, K, D]`
        other_biases: `[S - 1, K]`
    """

    means: Tensor
    deviations: Tensor
    emphasis: Tensor
    other_weights: Tensor
    other_biases: Tensor

    def __init__(self, width: int, num_classes: int, kinds: int) -> None:
        super().__init__(width, num_classes)
        for name, shape in {
            "means": (kinds, width),
            "deviations": (kinds, width),
            "emphasis": (width,),
            "other_weights": (kinds - 1, num_classes, width),
            "other_biases": (kinds - 1, num_classes),
        }.items():
            self.register_buffer(name, torch.ones(shape))

    def shares(self, features: Tensor) -> Tensor:
        """`[B, S]`: how well each kind fits each clip, under independent Gaussian features."""
        means, deviations = self.means.float(), self.deviations.float()
        # The squared distances are expanded into products, around a centre that keeps them exact.
        centred, means = features.float() - means[0], means - means[0]
        weights = self.emphasis / deviations.square()
        costs = (weights * means.square() / 2 + self.emphasis * deviations.log()).sum(1)
        with torch.autocast(features.device.type, enabled=False):
            costs = costs + centred.square() @ weights.T / 2 - centred @ (weights * means).T
        return (-SHARPNESS * costs).softmax(1)

    def forward(self, features: Tensor) -> Tensor:
        others = F.linear(features, self.other_weights.flatten(0, 1), self.other_biases.flatten())
        logits = torch.cat([super().forward(features), others], 1)
        logits = logits.reshape(-1, len(self.means), self.out_features)
        return (logits * self.shares(features)[..., None].to(logits.dtype)).sum(1)
