"""The losses of the stages that learn from the source views, and the base of those for one view."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts.method.losses import logits_of, view_tuning_loss
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.inference import model_input
from pov_prompts.training.loop import Objective, Schedule

LEAST_HEAD_RATE = 1e-3

Batch = Mapping[str, Tensor]


class LearnActions(Objective):
    """Stage 1: cross-entropy with no view prompts, and with masking prompts where there are boxes.

    The backbone trains, or only its LoRA layers and head if `whole` is false.
    """

    labels: Tensor

    def __init__(self, model: PromptedModel, labels: Tensor, smoothing: float, whole: bool) -> None:
        super().__init__()
        self.model, self.smoothing = model, smoothing
        self.register_buffer("labels", labels)
        model.view_prompts.requires_grad_(False)
        if whole:
            model.backbone.requires_grad_(True)

    def parameter_groups(self, schedule: Schedule) -> list[dict[str, Any]]:
        """The head is new, so it learns fast even where a pretrained backbone learns slowly."""
        classifier = self.model.host.classifier
        head = [] if classifier is None else list(classifier.parameters())
        groups, taken = super().parameter_groups(schedule), set(head)
        for group in groups:
            group["params"] = [p for p in group["params"] if p not in taken]
        return [*groups, {"params": head, "lr": max(schedule.learning_rate, LEAST_HEAD_RATE)}]

    def forward(self, batch: Batch) -> Tensor:
        clips = self.model.apply_masks(model_input(self.model, batch["clip"]), batch.get("boxes"))
        with self.model.prompts_disabled():
            logits = logits_of(self.model(clips))
        return F.cross_entropy(logits, self.labels[batch["index"]], label_smoothing=self.smoothing)


class LearnViews(Objective):
    """Stage 2: only the view prompts train."""

    labels: Tensor
    view_ids: Tensor

    def __init__(
        self,
        model: PromptedModel,
        labels: Tensor,
        view_ids: Tensor,
        weight: float,
        cross_view: str,
    ) -> None:
        super().__init__()
        self.model, self.weight, self.cross_view = model, weight, cross_view
        self.register_buffer("labels", labels)
        self.register_buffer("view_ids", view_ids)
        model.requires_grad_(False).view_prompts.requires_grad_(True)

    def forward(self, batch: Batch) -> Tensor:
        clips, index = model_input(self.model, batch["clip"]), batch["index"]
        return view_tuning_loss(
            self.model,
            clips,
            self.labels[index],
            self.view_ids[index],
            weight=self.weight,
            cross_view=self.cross_view,
        )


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

    def encode(self, batch: Batch) -> tuple[Tensor, ...]:
        return (*self.model.read(batch["clip"], self.view)[:2], batch["index"])
