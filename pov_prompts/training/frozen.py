"""Training on a frozen backbone: tune prompts if asked, and solve its head in closed form."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import InputError
from pov_prompts.hosts.framewise import Framewise
from pov_prompts.method import motion
from pov_prompts.method.familiarity import rejection_from
from pov_prompts.method.losses import cross_view_loss
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.cameras import keep_added_views, record_sources
from pov_prompts.training.feed import Items
from pov_prompts.training.heads import Heads, Sample, solve_heads
from pov_prompts.training.items import UNLABELLED, group_numbers, inputs_of, label_tensor
from pov_prompts.training.jitter import Jittered
from pov_prompts.training.loop import Objective
from pov_prompts.training.reading import Chosen, read, runtime_for
from pov_prompts.training.ridge import random_parts
from pov_prompts.training.scores import indices_by
from pov_prompts.training.simulation import KINDS, Simulated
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
        boxes: Each clip's `[T, 3, 4]` boxes of hands and object, for simulated views to follow.
    """

    clips: Items
    augmented: Items
    labels: Tensor
    views: Sequence[str]
    events: Tensor
    boxes: Items | None = None


def _sample(
    model: PromptedModel, examples: Examples, indices: Tensor, stages: Stages, kind: str | None
) -> Sample:
    """The features of these clips as they are, or else as a `kind` of simulated view.

    Reading them as they are also records each source view's statistics.
    """
    clips, views = examples.clips, [examples.views[index] for index in indices.tolist()]
    if kind is not None:
        clips = Simulated(clips, kind, examples.boxes, stages.tuning.seed)
    chosen, is_plain = Chosen(clips, indices.tolist()), kind is None and not model.is_opaque
    found = read(
        model, chosen, None if kind else views, stages.runtime, raw=True, describe=is_plain
    )
    classifier = model.host.classifier  # An opaque host finds it on its first call.
    if not isinstance(classifier, nn.Linear) or classifier.bias is None:
        raise InputError("This model has no linear head to solve. Wrap it with classes=.")
    if (most := int(examples.labels.max())) >= classifier.out_features:
        raise InputError(f"There is no class {most}: the head has {classifier.out_features}.")
    if kind is None:
        record_sources(model, chosen, views, found, stages.runtime)
    shares = F.one_hot(examples.labels[indices], classifier.out_features).float()
    return Sample(found.features, shares, examples.events[indices])


@cpu_by_default()
def _solved(model: PromptedModel, samples: Sequence[Sample]) -> tuple[Heads, Tensor]:
    width = samples[0].features.shape[1]
    return solve_heads(samples, motion.emphasis(width, model.host.classifies_motion))


def _mean(solutions: Sequence[Heads]) -> Heads:
    return Heads(*(torch.stack(parts).mean(0) for parts in zip(*solutions, strict=True)))


class CrossFitted(Objective):
    """Trains prompts under heads that left the clip out. Its own head would give it no loss."""

    heads: Tensor
    labels: Tensor
    folds: Tensor
    view_ids: Tensor

    def __init__(
        self, model: PromptedModel, examples: Examples, stages: Stages, weight: float
    ) -> None:
        super().__init__()
        self.model, self.weight = model, weight
        model.requires_grad_(False)
        for name in model.view_prompts.sources:
            model.view_prompts[name].tokens.requires_grad_(True)
        part = random_parts(len(examples.labels), stages.tuning.seed)[0]
        sample = _sample(model, examples, part, stages, None)
        rests = ([t[sample.events % FOLDS != fold] for t in sample] for fold in range(FOLDS))
        fits = [_solved(model, [Sample(*rest)])[0] for rest in rests]
        heads = torch.cat([torch.cat([fit.weights, fit.biases[..., None]], 2) for fit in fits])
        view_ids = model.view_prompts.ids(examples.views, len(examples.views))
        tables = {"heads": heads, "labels": examples.labels, "folds": examples.events % FOLDS}
        for name, table in (tables | {"view_ids": view_ids}).items():
            self.register_buffer(name, table)

    def encode(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        index, count = batch["index"], len(self.model.view_prompts.sources)
        ids = self.view_ids[index][None]
        if self.weight and count > 1:
            ids = torch.cat([ids, (ids + torch.randint_like(ids, 1, count)) % count])
        features = self.model.features(batch["clip"], ids).float()
        return features.unflatten(0, ids.shape).transpose(0, 1), index

    def loss(self, features: Tensor, index: Tensor) -> Tensor:
        by_fold = torch.einsum("bpf,hkf->hbpk", F.pad(features, (0, 1), value=1), self.heads)
        rows = torch.arange(len(index), device=index.device)
        logits = by_fold[self.folds[index], rows].transpose(0, 1)
        others = len(self.model.view_prompts.sources) - 1
        divergence = others * cross_view_loss(logits[0], logits[1:])
        return F.cross_entropy(logits[0], self.labels[index]) + self.weight * divergence


@torch.no_grad()
def _install(model: PromptedModel, heads: Heads) -> None:
    tensors = {"weight": heads.weights[0], "bias": heads.biases[0]}
    if len(heads.means) > 1:
        tensors |= {
            "means": heads.means,
            "deviations": heads.deviations,
            "emphasis": motion.emphasis(heads.means.shape[1], model.host.classifies_motion),
            "other_weights": heads.weights[1:],
            "other_biases": heads.biases[1:],
        }
    model.own_weights()
    model.host.make_room({f"{model.host.classifier_name}.{n}": t for n, t in tensors.items()})
    for name, values in tensors.items():
        getattr(model.host.classifier, name).copy_(values)


def learn_frozen(
    model: PromptedModel,
    examples: Examples,
    stages: Stages,
    weight: float,
    *,
    simulate: bool = True,
    old_classifier: nn.Module | None = None,
) -> list[str]:
    """Solve the head, and say what each added view kept.

    Args:
        weight: Of the cross-view loss, if `stages` sets epochs for tuning prompts.
        old_classifier: The one that added views' heads were fitted under, if it is already gone.
    """
    seed, count = stages.tuning.seed, len(examples.labels)
    if stages.tuning.epochs:
        if not model.view_prompts.num_tokens or len(examples.events.unique()) < FOLDS:
            raise InputError(f"Tuning prompts needs some tokens, and {FOLDS} events or more.")
        objective = CrossFitted(model, examples, stages, weight)
        stages.learn("stage 2", objective, Chosen(examples.augmented, range(count)), PROMPTS)
    kinds = KINDS if simulate and isinstance(model.host, Framewise) else {}
    solutions, generator = [], torch.Generator().manual_seed(seed)
    for part in reversed(random_parts(count, seed, 1 + sum(kinds.values()))):
        samples = [_sample(model, examples, part, stages, None)]
        for kind, share in kinds.items():
            drawn = torch.randperm(len(part), generator=generator, device="cpu")
            copied = part[drawn[: max(2, round(share * len(part)))]].sort().values
            samples.append(_sample(model, examples, copied, stages, kind))
        heads, held_out = _solved(model, samples)
        solutions.append(heads)
    for name, rows in indices_by([examples.views[index] for index in part.tolist()]).items():
        model.view_prompts[name].rejection = rejection_from(held_out[rows])
    old_classifier = old_classifier or copy.deepcopy(model.host.classifier)
    _install(model, _mean(solutions))
    return keep_added_views(model, old_classifier, samples[0].features, examples.labels[part])


def train_frozen(
    model: PromptedModel,
    clips: Items,
    labels: Any,
    views: str | Sequence[str] | Tensor,
    *,
    events: Sequence[Any] | None = None,
    boxes: Items | None = None,
    simulate: bool = True,
    augmented: Items | None = None,
    cross_view_weight: float = 1e-3,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    accumulation: int = 1,
    seed: int = 0,
    precision: str = "float32",
    workers: int = 0,
) -> None:
    """Solve the model's head, in place, from labelled clips. Added views are kept.

    Args:
        clips: A tensor `[N, ...]` of the model's inputs, or a map-style `Dataset` whose items are
            inputs, tuples that start with one, or dicts that hold one.
        labels: Each clip's class, as an index or a name.
        views: Each clip's view, by name or id, or one name for all.
        events: For each clip, a name that it shares with other cameras' clips of the same moment.
        boxes: Each clip's `[T, 3, 4]` boxes, as for masking prompts. Simulated views follow them.
        simulate: Whether a frame-by-frame model also learns heads for simulated views.
        augmented: For tuning prompts, the same clips under your own random augmentation.
        epochs: Also tune the source views' prompts, for this many passes.
    """
    clips = inputs_of(model, clips, precision=precision)
    ids = model.view_prompts.ids(views, len(clips)).expand(len(clips)).tolist()
    labels = label_tensor(labels, len(clips), model.classes).cpu()
    if UNLABELLED in labels or len(model.views) in ids:
        raise InputError("Give the class and the view of every clip.")
    if boxes is not None and len(boxes) != len(clips):
        raise InputError(f"There are boxes for {len(boxes):,} clips, but {len(clips):,} clips.")
    examples = Examples(
        clips,
        Jittered(clips) if augmented is None else inputs_of(model, augmented, "augmented"),
        labels,
        [model.views[view] for view in ids],
        group_numbers(range(len(clips)) if events is None else events, len(clips), "events").cpu(),
        boxes,
    )
    tuning = Tuning(epochs, batch_size, learning_rate, accumulation, seed)
    stages = Stages(runtime_for(model, precision, workers), tuning)
    with modes_kept(model):
        for line in learn_frozen(model, examples, stages, cross_view_weight, simulate=simulate):
            stages.runtime.say(line)
