"""The paper's zero-shot stage: confident predictions, spread over the classes."""

from torch import Tensor

from pov_prompts.adaptation.published import PublishedMethod
from pov_prompts.method.losses import information_maximization_loss
from pov_prompts.training.tuning import Budget


class Objective(PublishedMethod):
    title, budget, prompted = "POV", Budget(1e-2), True
    divisible = False

    def loss(self, features: Tensor, logits: Tensor, index: Tensor) -> Tensor:
        return information_maximization_loss(logits, diversity=self.stages.tuning.diversity)
