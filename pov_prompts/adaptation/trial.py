"""Trying gradient steps on a view, in a way that can be taken back."""

from copy import deepcopy
from dataclasses import dataclass

from pov_prompts.adaptation.distillation import default_rank
from pov_prompts.hosts.framewise import Framewise
from pov_prompts.method.bottlenecks import Bottleneck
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
        self.earlier, trial = self.prompts[view], deepcopy(self.prompts[view])
        self.prompts[view], trial.head, self.is_warm = trial, None, False
        if trial.bottleneck is None and refinement.rank != 0:
            rank, starter = refinement.rank or default_rank(model), self.prompts.starter
            with stages.runtime.seeded(stages.tuning.seed):
                trial.bottleneck = Bottleneck(model.host.widths, rank)
            if refinement.warm_start and starter is not None and starter.rank == rank:
                trial.bottleneck, self.is_warm = deepcopy(starter).requires_grad_(True), True

    def undo(self) -> None:
        self.prompts[self.view] = self.earlier
