"""Teaching a view, by gradient, to give set outputs and features."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts.adaptation.published import OnView
from pov_prompts.model.prompted import PromptedModel

RANK = 48
MOST_BYTES = 950_000
FEATURE_WEIGHT = 4.0
SMOOTHING = 0.1


def default_rank(model: PromptedModel) -> int:
    """That of the model's other bottleneck adapters, or else the most that fits in 1 MB."""
    if ranks := model.view_prompts.ranks:
        return next(iter(ranks.values()))
    if model.view_prompts.starter:
        return model.view_prompts.starter.rank
    widths: Sequence[int] = model.host.widths
    return max(1, min(RANK, MOST_BYTES // (8 * sum(widths)) - 1))


class Distillation(OnView):
    """Match `targets: [N, K]`, and `features: [N, D]` in the rows where those are not zero.

    The targets are class shares or, given their `variance`, outputs to regress.
    """

    targets: Tensor
    features: Tensor

    def __init__(
        self,
        model: PromptedModel,
        view: str,
        targets: Tensor,
        features: Tensor,
        variance: float | None = None,
    ) -> None:
        super().__init__(model, view)
        self.variance = variance
        self.register_buffer("targets", targets)
        self.register_buffer("features", features)

    def loss(self, features: Tensor, outputs: Tensor, index: Tensor) -> Tensor:
        if self.variance is not None:
            return (outputs - self.targets[index]).square().sum(1).mean() / self.variance
        wanted = self.features[index]
        apart = (1 - F.cosine_similarity(features, wanted)) * wanted.any(1)
        wrong = F.cross_entropy(outputs, self.targets[index], label_smoothing=SMOOTHING)
        return wrong + FEATURE_WEIGHT * apart.mean()


class IntoBottleneck(Distillation):
    """The view's tokens stay the joint prompt, so its bottleneck suits any view that begins so."""

    def trained(self) -> Iterable[nn.Parameter]:
        bottlenecks = self.model.view_prompts[self.view].bottleneck
        return [] if bottlenecks is None else bottlenecks.parameters()
