"""What training does to a model's views: sources get statistics, and added views stay usable."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import listed
from pov_prompts.backbones.weights.install import count_classes
from pov_prompts.method.corrections import Statistics, ViewHead
from pov_prompts.model.prompted import PromptedModel, Reading
from pov_prompts.training.appearance import appearance_of
from pov_prompts.training.heads import matching_classes
from pov_prompts.training.reading import Chosen
from pov_prompts.training.ridge import moments
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.scores import indices_by


def record_sources(
    model: PromptedModel, clips: Chosen, views: Sequence[str], reading: Reading, runtime: Runtime
) -> None:
    """Give each source view the statistics and the appearance of its own among these clips."""
    for name, rows in indices_by(views).items():
        view, own = model.view_prompts[name], Chosen(clips.clips, [clips.indices[r] for r in rows])
        descriptors = None if reading.descriptors is None else reading.descriptors[rows]
        view.appearance = appearance_of(model, name, own, descriptors, runtime)
        if len(rows) > 1:
            view.statistics = Statistics(*moments(reading.features[rows]))


def _for_new_classes(head: ViewHead, old: Tensor) -> ViewHead:
    """The head's rows in the order of the new classes. `old` is -1 for those that have none."""
    old, is_kept = old.to(head.bias.device), (old >= 0).to(head.bias)
    guesses = (head.guesses[:, None] == old).float()
    return ViewHead(
        head.weight[old] * is_kept[:, None],
        torch.where(old >= 0, head.bias[old], head.missing),
        head.gain,
        head.missing,
        head.seen,
        guesses.argmax(1),
    )


@torch.no_grad()
@cpu_by_default()
def keep_added_views(
    model: PromptedModel, old_classifier: Any, features: Tensor, labels: Tensor
) -> list[str]:
    """After a change of classes, keep each added view's head for the classes that remain.

    Returns a sentence for each added view.
    """
    prompts, lines = model.view_prompts, []
    count = count_classes(model.host) or 0
    names = model.classes or [str(number) for number in range(count)]
    for name, view in prompts.items():
        if name in prompts.sources:
            continue
        line = f"The camera {name!r} is kept"
        if view.head is not None:
            old_count = len(view.head.bias)
            weight = next(old_classifier.parameters())
            old = matching_classes(old_classifier(features.to(weight)).cpu(), labels, len(names))
            view.head = _for_new_classes(view.head, old) if (old >= 0).any() else None
            new = [names[number] for number in (old < 0).nonzero()[:, 0].tolist()]
            line += f", with its head for {len(names) - len(new)} of the {len(names)} classes"
            line += f". Adapt it again to teach it {listed(new)}" if new else ""
            if view.rejection is not None and (new or len(names) != old_count):
                view.rejection = None
                line += ". It has no threshold for unknown actions until it is adapted again"
        lines.append(f"{line}.")
    return lines
