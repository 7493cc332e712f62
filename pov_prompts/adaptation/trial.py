"""Trying gradient steps on a view, in a way that can be taken back."""

from dataclasses import dataclass

from pov_prompts.adaptation.distillation import default_rank
from pov_prompts.hosts.framewise import Framewise
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.stages import Stages


@dataclass(frozen=True)
class Refinement:
    """How a view may be refined by gradient.

    Attributes:
        rank: Of its bottleneck adapter; 0 gives it none, and None the usual one.
        warm_start: Whether a new bottleneck begins as the model's warm start, if there is one.
        diversity: With no labels or teachers, the pull towards even classes.
    """

    allowed: bool = True
    rank: int | None = None
    warm_start: bool = True
    diversity: float = 1.0

    def suits(self, model: PromptedModel, stages: Stages) -> bool:
        """A model that runs frame by frame takes so long that it is refined only on request."""
        host = model.host
        has_weights = host.widths and (self.rank != 0 or model.view_prompts.num_tokens)
        wanted = stages.tuning.epochs or not isinstance(host, Framewise)
        return bool(self.allowed and has_weights and wanted)


class Trial:
    """Takes a view's head off and gives it a bottleneck adapter, until `undo` is called."""

    def __init__(
        self, model: PromptedModel, view: str, refinement: Refinement, stages: Stages
    ) -> None:
        self.prompts, self.view = model.view_prompts, view
        self.head = self.prompts.head_of(view)
        self.prompts.set_head(view, None)
        self.saved = [tensor.clone() for tensor in self.prompts.owned_by(view)]
        self.is_new = view not in self.prompts.owners and refinement.rank != 0
        self.is_warm = False
        if self.is_new:
            with stages.runtime.seeded(stages.tuning.seed):
                self.prompts.add_bottleneck(
                    view, model.host.widths, refinement.rank or default_rank(model)
                )
            self.is_warm = refinement.warm_start and self.prompts.start_warm(view, 1)

    def undo(self) -> None:
        prompts = self.prompts
        if self.is_new and prompts.updates is not None:
            prompts.updates.drop(self.view)
            prompts.updates = prompts.updates if prompts.owners else None
        prompts.set_head(self.view, None)
        for tensor, values in zip(prompts.owned_by(self.view), self.saved, strict=True):
            tensor.copy_(values)
        prompts.set_head(self.view, self.head)
