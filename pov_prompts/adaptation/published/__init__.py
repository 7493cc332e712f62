"""The paper's ways to adapt, and the baselines that it is compared with. Each is one file."""

from importlib import import_module
from typing import ClassVar

import torch

from pov_prompts._utils.errors import InputError
from pov_prompts.adaptation.evidence import Footage
from pov_prompts.method.bottlenecks import new_bottleneck
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.objectives import OnView
from pov_prompts.training.reading import Chosen, Readings, read
from pov_prompts.training.stages import Stages
from pov_prompts.training.tuning import Budget


class PublishedMethod(OnView):
    """A loss on the camera's clips, or on its labelled ones. There is no held-out check.

    Attributes:
        title: Its name in `compare`.
        prompted: Whether it is compared with view prompts on.
    """

    title: ClassVar[str]
    budget: ClassVar[Budget]
    needs_labels: ClassVar = False
    prompted: ClassVar = False

    def __init__(self, model: PromptedModel, footage: Footage, stages: Stages) -> None:
        view, rank = model.view_prompts[footage.view], stages.tuning.rank
        is_bare = self.prompted and not self.needs_labels and not model.view_prompts.num_tokens
        if view.bottleneck is None and (rank or (is_bare and model.host.widths)):
            with stages.runtime.seeded(stages.tuning.seed):
                view.bottleneck = new_bottleneck(model.host.widths, rank)
        super().__init__(model, footage.view)
        self.footage, self.stages = footage, stages
        self.indices = footage.labelled() if self.needs_labels else range(len(footage.clips))

    def reading(self, step: int = 1) -> Readings:
        clips = Chosen(self.footage.clips, self.indices[::step])
        return read(self.model, clips, self.view, self.stages.runtime)

    def _largest_share(self) -> float:
        classes = self.reading(1 + len(self.indices) // 4096).outputs.argmax(1)
        return classes.bincount().max().item() / len(classes)

    def run(self, name: str, guarded: bool) -> str | None:
        """Train. If `guarded`, undo a collapse into one class, and return that as the reason."""
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if not trained:
            raise InputError(f"This model has none of the parameters that {name!r} trains.")
        guarded = guarded and not self.needs_labels and self._largest_share() <= 0.95
        saved = {parameter: parameter.detach().clone() for parameter in trained if guarded}
        clips = Chosen(self.footage.augmented, self.indices)
        self.stages.learn(f"{self.view}: {name}", self, clips, self.budget)
        if not guarded or (share := self._largest_share()) <= 0.95:
            return None
        with torch.no_grad():
            for parameter, values in saved.items():
                parameter.copy_(values)
        return f"predictions collapsed, with {share:.0%} in one class"


def method_named(name: str) -> type[PublishedMethod]:
    return import_module(f"{__name__}.{name}").Objective
