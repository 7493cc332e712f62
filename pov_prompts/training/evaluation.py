"""`evaluate`: the accuracy of any model on labelled clips."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError
from pov_prompts.backbones.weights.install import count_classes
from pov_prompts.method.choices import ViewChoice
from pov_prompts.model.prompted import FixedView, PromptedModel
from pov_prompts.model.wrap import wrap_with_view_prompts
from pov_prompts.training.intervals import Gain, accuracy_interval, paired_gain
from pov_prompts.training.items import UNLABELLED, group_numbers, inputs_of, label_tensor
from pov_prompts.training.reading import Chosen, count_items, read, runtime_for
from pov_prompts.training.stages import modes_kept


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A model's scores, as fractions from 0 to 1. Each tensor has a row for each labelled clip.

    Attributes:
        top1: The share of clips whose likeliest class is right.
        top5: The share whose class is among the five likeliest.
        mean_class: The mean of the top-1 of each class that has clips.
        interval: The 95% confidence interval of `top1`.
        per_class: `{"clips": ..., "top1": ...}` for each such class, by name or else by index.
        indices: The labelled clips' indices among all that were given.
        labels: Their true classes.
        predictions: Their likeliest classes.
        hits: Whether those are right.
        groups: A number for each clip's group, if groups were given.
    """

    top1: float
    top5: float
    mean_class: float
    interval: tuple[float, float]
    per_class: dict[Any, dict[str, float]] = field(repr=False)
    indices: Tensor = field(repr=False)
    labels: Tensor = field(repr=False)
    predictions: Tensor = field(repr=False)
    hits: Tensor = field(repr=False)
    groups: Tensor | None = field(repr=False)

    def against(self, other: Evaluation) -> Gain:
        """The gain in top-1 over `other`, an evaluation of the same clips, by a paired test."""
        if not (
            torch.equal(self.indices, other.indices) and torch.equal(self.labels, other.labels)
        ):
            raise InputError("A paired test needs the same clips and labels, in the same order.")
        groups = [one.groups for one in (self, other) if one.groups is not None]
        if groups and not torch.equal(groups[0], groups[-1]):
            raise InputError("The two evaluations have different groups. Give both the same ones.")
        return paired_gain(other.hits, self.hits, groups[0] if groups else None)

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"Top-1 is {self.top1:.1%} (95% interval {low:.1%} to {high:.1%}) on "
            f"{len(self.hits):,} clips. Top-5 is {self.top5:.1%}, and the mean over classes "
            f"{self.mean_class:.1%}."
        )


def score_outputs(
    outputs: Tensor,
    labels: Tensor,
    classes: Sequence[str] | None = None,
    groups: Tensor | None = None,
    indices: Tensor | None = None,
) -> Evaluation:
    """Score `[N, K]` logits or probabilities. A label of `K` or more is always missed."""
    predictions = outputs.argmax(1)
    hits = predictions == labels
    in_top5 = (outputs.topk(min(5, outputs.shape[1])).indices == labels[:, None]).any(1) | hits
    counts, right = labels.bincount().tolist(), labels.bincount(hits.double()).tolist()
    per_class: dict[Any, dict[str, float]] = {
        classes[label] if classes else label: {"clips": count, "top1": right[label] / count}
        for label, count in enumerate(counts)
        if count
    }
    return Evaluation(
        top1=hits.double().mean().item(),
        top5=in_top5.double().mean().item(),
        mean_class=sum(entry["top1"] for entry in per_class.values()) / len(per_class),
        interval=accuracy_interval(hits, groups),
        per_class=per_class,
        indices=torch.arange(len(labels)) if indices is None else indices,
        labels=labels,
        predictions=predictions,
        hits=hits,
        groups=groups,
    )


@contextmanager
def _wrapped(model: nn.Module) -> Iterator[PromptedModel]:
    """Yield the model, wrapping it if needed, and restore its modes and flags afterwards."""
    if isinstance(model, PromptedModel):
        with modes_kept(model):
            yield model
        return
    wrapped = wrap_with_view_prompts(model, 1, num_tokens=0, train_head=False)
    try:
        yield wrapped
    finally:
        wrapped.unwrap()


def evaluate(
    model: nn.Module,
    clips: Any,
    labels: Any,
    view: ViewChoice = None,
    groups: Any = None,
    *,
    classes: Sequence[str] | None = None,
    precision: str = "float32",
    workers: int = 0,
) -> Evaluation:
    """Score a classifier, wrapped or not, on the clips that have a label. It is left unchanged.

    Args:
        clips: A tensor `[N, ...]` of the model's inputs, or a map-style `Dataset` whose items are
            inputs, tuples that start with one, or dicts that hold one.
        labels: Every clip's class, with None where there is none, or a mapping from a clip's index
            to its class. A class is an index or a name.
        view: The camera, or one for each clip. None is a camera that the model has not seen.
        groups: Each clip's take or person. Clips of one group are correlated, so the interval
            widens to allow for that. Without groups, clips count as independent.
        classes: The names of the model's outputs, if it was not wrapped with them.
        precision: `"auto"`, `"bfloat16"` or `"float16"` turn on autocast.
        workers: Processes that load clips.
    """
    if isinstance(model, FixedView):
        view = model.view if view is None else view
        model = model.model
    if view is not None and not isinstance(model, PromptedModel):
        raise InputError("This model has no views. Leave out view, or pass the wrapped model.")
    count = count_items(clips, "clips")
    with _wrapped(model) as wrapped:
        if not wrapped.is_opaque and count_classes(wrapped.host) is None:
            raise InputError("This model has no classifier. Wrap it with classes=, and train it.")
        classes = wrapped.classes if classes is None else list(classes)
        labels = label_tensor(labels, count, classes)
        if not len(indices := (labels != UNLABELLED).nonzero()[:, 0]):
            raise InputError("None of the clips has a label, so there is nothing to score.")
        if groups is not None:
            groups = group_numbers(group_numbers(groups, count)[indices], len(indices))
        names: list[Any] = [*wrapped.views, None]
        ids = wrapped.view_prompts.ids(view, count).cpu().expand(count)[indices]
        chosen = Chosen(inputs_of(wrapped, clips, precision=precision), indices.tolist())
        runtime = runtime_for(wrapped, precision, workers)
        outputs = read(wrapped, chosen, [names[i] for i in ids.tolist()], runtime).outputs
    if (width := outputs.shape[1]) < 2:
        raise InputError("The model gives one value for a clip, but each class needs a score.")
    if classes and len(classes) != width:
        raise InputError(
            f"There are {len(classes)} class names, but the model has {width} outputs."
        )
    if labels.max() >= width:
        raise InputError(f"There is no class {labels.max()}: the model has {width} outputs.")
    return score_outputs(outputs, labels[indices], classes, groups, indices)
