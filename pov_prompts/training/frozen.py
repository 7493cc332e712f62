"""Training on a frozen backbone: solve its head from one pass, and then, if asked, tune prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts._utils.errors import InputError
from pov_prompts.method.losses import cross_view_loss
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.feed import Items
from pov_prompts.training.jitter import Jittered
from pov_prompts.training.loop import Objective
from pov_prompts.training.reading import Chosen, count_items, read, runtime_for
from pov_prompts.training.ridge import (
    Ridge,
    Standardised,
    balancing_weights,
    best_scale,
    random_parts,
)
from pov_prompts.training.stages import Stages, modes_kept
from pov_prompts.training.tuning import Budget, Tuning

PROMPTS = Budget(0.01)
FOLDS = 4


@dataclass
class Examples:
    """Labelled clips of the source views.

    Attributes:
        augmented: The same clips, changed at random on each read.
        events: `[N]`; clips that share a number show one moment, and are held out together.
    """

    clips: Items
    augmented: Items
    labels: Tensor
    views: Sequence[str]
    events: Tensor


def _solved(features: Tensor, shares: Tensor, events: Tensor) -> Tensor:
    """`[K, F + 1]`: a weight with the bias as its last column, calibrated on held-out events."""
    inputs = Standardised(features)
    ridge = Ridge(inputs.gram, shares, balancing_weights(shares))
    weight, bias = inputs.linear(ridge.coefficients)
    # Where every class has a single event, held-out clips say nothing of the scale.
    scale = max(best_scale(ridge.held_out(events), shares), 4.0)
    return scale * torch.cat([weight, (bias + ridge.intercept)[:, None]], 1)


def _heads(model: PromptedModel, examples: Examples, stages: Stages, folds: int) -> Tensor:
    """`[1 + folds, K, F + 1]`: the head of all the clips, then those that leave out each fold."""
    classifier: Any = model.host.classifier
    parts, total = random_parts(len(examples.labels), stages.tuning.seed), torch.zeros(())
    for part in parts:
        views = [examples.views[index] for index in part.tolist()]
        features = read(
            model, Chosen(examples.clips, part.tolist()), views, stages.runtime
        ).features
        shares = F.one_hot(examples.labels[part], classifier.out_features).float()
        events = examples.events[part]
        kept: list[slice | Tensor] = [
            slice(None),
            *(events % FOLDS != fold for fold in range(folds)),
        ]
        total = total + torch.stack([_solved(features[k], shares[k], events[k]) for k in kept])
    return total / len(parts)


class CrossFitted(Objective):
    """Prompts learn from heads that have not fitted the clip, so there is something to learn."""

    heads: Tensor
    labels: Tensor
    folds: Tensor
    view_ids: Tensor

    def __init__(
        self, model: PromptedModel, examples: Examples, heads: Tensor, weight: float
    ) -> None:
        super().__init__()
        self.model, self.weight = model, weight
        for _, view in model.requires_grad_(False).view_prompts.items():
            view.tokens.requires_grad_(True)
        view_ids = model.view_prompts.ids(examples.views, len(examples.views))
        tables = {"heads": heads, "labels": examples.labels, "folds": examples.events % FOLDS}
        for name, table in (tables | {"view_ids": view_ids}).items():
            self.register_buffer(name, table)

    def encode(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        index, count = batch["index"], len(self.model.views)
        ids = self.view_ids[index][None]
        if self.weight and count > 1:
            ids = torch.cat([ids, (ids + torch.randint_like(ids, 1, count)) % count])
        features = self.model.features(batch["clip"], ids).float()
        return features.unflatten(0, ids.shape).transpose(0, 1), index

    def loss(self, features: Tensor, index: Tensor) -> Tensor:
        by_fold = torch.einsum("bpf,hkf->hbpk", F.pad(features, (0, 1), value=1), self.heads)
        logits = by_fold[self.folds[index], torch.arange(len(index))].transpose(0, 1)
        divergence = (len(self.model.views) - 1) * cross_view_loss(logits[0], logits[1:])
        return F.cross_entropy(logits[0], self.labels[index]) + self.weight * divergence


def learn_frozen(model: PromptedModel, examples: Examples, stages: Stages, weight: float) -> None:
    """Solve the head. If `stages` sets epochs, first tune prompts, with this cross-view weight."""
    classifier = model.host.classifier
    if not isinstance(classifier, nn.Linear) or classifier.bias is None:
        raise InputError("This model has no linear head to solve. Wrap it with classes=.")
    if stages.tuning.epochs:
        if not model.view_prompts.num_tokens or len(examples.events.unique()) < FOLDS:
            raise InputError(f"Tuning prompts needs some tokens, and {FOLDS} events or more.")
        objective = CrossFitted(model, examples, _heads(model, examples, stages, FOLDS)[1:], weight)
        stages.learn(
            "stage 2", objective, Chosen(examples.augmented, range(len(examples.labels))), PROMPTS
        )
    head = _heads(model, examples, stages, 0)[0]
    if model.host.classifier is not classifier:  # The first input showed which layer it is.
        return learn_frozen(model, examples, stages, weight)
    model.own_weights()
    with torch.no_grad():
        classifier.weight.copy_(head[:, :-1])
        classifier.bias.copy_(head[:, -1])


def train_frozen(
    model: PromptedModel,
    clips: Items,
    labels: Sequence[int] | Tensor,
    views: str | Sequence[str] | Tensor,
    *,
    events: Sequence[Any] | None = None,
    augmented: Items | None = None,
    cross_view_weight: float = 1e-3,
    precision: str = "float32",
    workers: int = 0,
    **tuning: Any,
) -> None:
    """Solve the model's head, in place, from one pass over labelled clips.

    Args:
        clips: A tensor `[N, ...]` of the model's inputs, or a map-style `Dataset` of single inputs.
        labels: Each clip's class index.
        views: Each clip's view, by name or id, or one name for all.
        events: For each clip, a name that it shares with other cameras' clips of the same moment.
        augmented: For tuning prompts, the same clips under your own random augmentation.
        **tuning: `epochs` also tunes the prompts. Others: `learning_rate`, `batch_size`, `seed`.
    """
    count = count_items(clips, "clips")
    ids = model.view_prompts.ids(views, count).expand(count).tolist()
    labels, classes = (
        torch.as_tensor(labels).cpu(),
        getattr(model.host.classifier, "out_features", 0),
    )
    events = (
        range(count)
        if events is None
        else events.tolist()
        if isinstance(events, Tensor)
        else events
    )
    if labels.shape != (count,) or len(events) != count or labels.is_floating_point():
        raise InputError(f"Give one class index, and if any one event, for each of {count} clips.")
    if classes and not 0 <= labels.min() <= labels.max() < classes:
        raise InputError(f"Labels must be from 0 to {classes - 1}, since the head has {classes}.")
    if len(model.views) in ids:
        raise InputError("Give the view of every clip.")
    names = [model.views[view] for view in ids]
    examples = Examples(
        clips,
        Jittered(clips) if augmented is None else augmented,
        labels.long(),
        names,
        numbered(events),
    )
    with modes_kept(model):
        stages = Stages(runtime_for(model, precision, workers), Tuning(**tuning))
        learn_frozen(model, examples, stages, cross_view_weight)


def numbered(keys: Sequence[Any]) -> Tensor:
    """A number for each key, counting in the order in which they first appear."""
    numbers: dict[Any, int] = {}
    return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys])
