"""Training a run from a manifest: stage 1 learns the actions, and stage 2 the views."""

import copy
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pov_prompts._utils.errors import InputError
from pov_prompts.backbones.catalogue import TINY
from pov_prompts.backbones.origin import origin_of
from pov_prompts.backbones.weights.install import new_classifier
from pov_prompts.data.dataset import ClipDataset
from pov_prompts.data.leaks import footprint
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.hosts import host_of
from pov_prompts.method.masking import MaskPrompts
from pov_prompts.model.backbone import load_backbone
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.model.wrap import wrap_with_view_prompts
from pov_prompts.runs.defaults import Budget, augmentation, token_dropout
from pov_prompts.runs.rows import label_ids, labelled, readable_rows, respelled, speller
from pov_prompts.runs.run import Run, read_record
from pov_prompts.runs.settings import TrainSettings, split_names
from pov_prompts.runs.warm_start import learn_warm_start
from pov_prompts.training.objectives import LearnActions, LearnViews
from pov_prompts.training.runtime import Runtime

FROM_SCRATCH = Budget(1e-3, clips=80_000, fewest=20, most=200)
FINE_TUNING = Budget(2e-4, clips=16_000, fewest=5, most=50)
LORA = Budget(2e-3, clips=20_000, fewest=5, most=50)
TOKEN_DROPOUT = 0.5
SHARED_VIEW = "any camera"
MASK_SHARE = 20 / 224


def source_rows(manifest: Manifest, settings: TrainSettings) -> Manifest:
    """The labelled rows of the source views, once all their files are known to be readable."""
    chosen = manifest.select(split_names(settings.views)) if settings.views else manifest
    source = labelled(chosen)
    if settings.views:
        for view in chosen.views:
            labelled(chosen.select(view))
    return Manifest(manifest.path, readable_rows(source))


def _class_parts(rows: Sequence[Row], classes: Sequence[str]) -> list[list[str]] | None:
    parts = {row.label: [row.verb, row.noun] for row in rows if row.verb and row.noun}
    return [parts[name] for name in classes] if parts.keys() >= set(classes) else None


def _wrap(
    backbone: nn.Module,
    source: Manifest,
    settings: TrainSettings,
    classes: Sequence[str],
    **options: Any,
) -> PromptedModel:
    model = wrap_with_view_prompts(
        backbone,
        [SHARED_VIEW] if settings.shared_prompt else source.views,
        num_tokens=settings.tokens,
        level=settings.level.lower()
        if settings.level.isalpha()
        else settings.numbers("level", int),
        joint=settings.joint,
        dropout=settings.prompt_dropout,
        classes=classes,
        **options,
    )
    model.gradient_checkpointing = settings.checkpointing
    model.token_dropout = token_dropout(settings, TOKEN_DROPOUT)
    return model


def rewrapped(run: Run, source: Manifest, settings: TrainSettings) -> Run:
    """A copy of a run's trained backbone with new prompts, to repeat stage 2 on."""
    torch.manual_seed(settings.seed)
    model = _wrap(copy.deepcopy(run.model.backbone), source, settings, run.classes)
    model.class_parts = run.model.class_parts
    return Run(model, footprint=run.footprint)


def start_run(source: Manifest, settings: TrainSettings) -> Run:
    """An untrained run. Its head needs gradients if it is new."""
    if settings.stage == "views" and settings.lora:
        raise InputError("--lora belongs to stage 1, which --stage views leaves out.")
    torch.manual_seed(settings.seed)
    size = settings.numbers("size", int, (1, 2))
    backbone, preprocessing = load_backbone(
        settings.backbone,
        num_frames=settings.frames,
        size=size and (size[0], size[-1]),
        mean=settings.numbers("mean", float, (3,)),
        std=settings.numbers("std", float, (3,)),
    )
    origin, labels = origin_of(backbone), sorted({str(row.label) for row in source.rows})
    known = (origin and origin.classes) or []
    keeps_head = settings.stage == "views" and set(map(speller(known), labels)) <= set(known)
    if not keeps_head and len(labels) < 2:
        raise InputError(f"{source.path} has only the label {labels[0]!r}. Training needs two.")
    if not keeps_head:
        new_classifier(host_of(backbone), len(labels))

    masks = None
    if settings.stage == "all" and settings.masks != "off" and any(r.boxes for r in source.rows):
        side = settings.mask_size or max(1, round(MASK_SHARE * min(preprocessing.size)))
        masks = MaskPrompts(side, settings.masks)
    model = _wrap(
        backbone,
        source,
        settings,
        known if keeps_head else labels,
        masks=masks,
        train_head=not keeps_head,
    )
    if settings.lora:
        model.add_lora(settings.lora)
    model.class_parts = _class_parts(respelled(source, model).rows, model.classes or ())
    folder = Path(settings.backbone)
    name = folder.name if folder.exists() else settings.backbone
    run = Run(model, {"train": asdict(settings) | {"backbone": name}}, {}, footprint(source.rows))
    run.remember(read_record(folder, "footprint"))
    return run


class Training:
    """The two stages on one set of clips. Each changes the run that it is given."""

    def __init__(
        self, run: Run, source: Manifest, settings: TrainSettings, runtime: Runtime
    ) -> None:
        self.settings, self.runtime = settings, runtime
        self.rows = respelled(source, run.model).rows
        self.labels = label_ids(self.rows, run.classes)
        self.clips: ClipDataset = run.clips(
            self.rows,
            augmentation=augmentation(settings, run.classes),
            boxes=run.model.masks is not None,
        )

    def learn_actions(self, run: Run, checkpoints: Path | None = None) -> None:
        settings = self.settings
        budget = (
            LORA if settings.lora else FROM_SCRATCH if settings.backbone == TINY else FINE_TUNING
        )
        schedule = budget.schedule(settings, len(self.rows), weight_decay=settings.weight_decay)
        objective = LearnActions(
            run.model, self.labels, settings.label_smoothing, not settings.lora
        )
        run.learn("stage 1", objective, self.clips, schedule, self.runtime, checkpoints)

    def learn_views(self, run: Run, checkpoints: Path | None = None) -> None:
        settings, model = self.settings, run.model
        budget = Budget(settings.view_learning_rate, clips=2_000, fewest=1, most=20)
        schedule = budget.schedule(
            settings,
            len(self.rows),
            epochs=settings.view_epochs,
            learning_rate=budget.learning_rate,
        )
        views = [SHARED_VIEW if settings.shared_prompt else row.view for row in self.rows]
        view_ids = model.view_prompts.ids(views, len(views))
        new_head = settings.stage == "views" and any(
            p.requires_grad for p in model.backbone.parameters()
        )
        objective = LearnViews(
            model, self.labels, view_ids, settings.cross_view_weight, settings.cross_view, new_head
        )
        run.learn("stage 2", objective, self.clips, schedule, self.runtime, checkpoints)


def train(
    source: Manifest, settings: TrainSettings, runtime: Runtime, checkpoints: Path | None = None
) -> Run:
    """Train on the rows from `source_rows`, going on from any `checkpoints` of the same job."""
    run = start_run(source, settings)
    runtime.say(
        f"Training on {len(source.rows):,} clips of {len(run.classes)} classes from "
        f"{', '.join(source.views)}, on {runtime}."
    )
    training = Training(run, source, settings, runtime)
    if settings.stage == "all":
        training.learn_actions(run, checkpoints)
    training.learn_views(run, checkpoints)
    learn_warm_start(run, training.rows, settings, runtime, checkpoints)
    return run
