"""Training a run from a manifest: stage 1 learns the actions, and stage 2 the views."""

import copy
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.hub import Source
from pov_prompts.adapters.folder import read_config
from pov_prompts.backbones.catalogue import TINY
from pov_prompts.backbones.origin import origin_of
from pov_prompts.backbones.weights.install import new_classifier
from pov_prompts.data.leaks import footprint
from pov_prompts.data.manifest import Manifest, Row, name_key
from pov_prompts.data.video.opening import median_seconds, open_row
from pov_prompts.hosts import host_of
from pov_prompts.hosts.framewise import Framewise
from pov_prompts.method.familiarity import FEWEST_CLIPS
from pov_prompts.method.masking import MaskPrompts
from pov_prompts.model.backbone import load_backbone
from pov_prompts.model.base import holds_adapter
from pov_prompts.model.load import load_pretrained
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.model.sharing import take_cameras
from pov_prompts.model.wrap import wrap_with_view_prompts
from pov_prompts.runs.estimate import announce
from pov_prompts.runs.rows import (
    label_ids,
    labelled,
    readable_rows,
    respelled,
    speller,
    still_classes,
)
from pov_prompts.runs.run import Run, read_record
from pov_prompts.runs.settings import TrainSettings, split_names
from pov_prompts.runs.warm_start import BUDGET as WARM_START
from pov_prompts.runs.warm_start import learn_warm_start
from pov_prompts.training.cameras import record_sources
from pov_prompts.training.frozen import Examples, learn_frozen
from pov_prompts.training.items import group_numbers
from pov_prompts.training.objectives import LearnActions, LearnViews
from pov_prompts.training.reading import Boxes, Chosen, read
from pov_prompts.training.ridge import random_parts
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.simulation import KINDS
from pov_prompts.training.tuning import Budget

FROM_SCRATCH = Budget(1e-3, clips=80_000, fewest=20, most=200, token_dropout=0.5)
FINE_TUNING = Budget(2e-4, clips=16_000, fewest=5, most=50, token_dropout=0.5)
LORA = Budget(2e-3, clips=20_000, fewest=5, most=50, token_dropout=0.5)
VIEWS = Budget(0.01, clips=2_000, most=20, token_dropout=0.5)
VIEWS_AFTER_ACTIONS = replace(VIEWS, clips=400)  # Stage 1 has fitted these clips already.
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


def threshold_rows(held_out: Manifest, source: Manifest) -> dict[str, list[Row]]:
    """Each source camera's held-out rows, leaving out those whose label is an unknown class."""
    view_of, classes = speller(source.views), {name_key(str(row.label)) for row in source.rows}
    rows = [r for r in readable_rows(held_out) if not r.label or name_key(r.label) in classes]
    found = {view: [row for row in rows if view_of(row.view) == view] for view in source.views}
    if few := [view for view, own in found.items() if len(own) < FEWEST_CLIPS]:
        raise InputError(
            f"{held_out.path} needs {FEWEST_CLIPS} clips of known actions from {listed(few)}."
        )
    return found


def _class_parts(rows: Sequence[Row], classes: Sequence[str]) -> list[list[str]] | None:
    parts = {row.label: [row.verb, row.noun] for row in rows if row.verb and row.noun}
    return [parts[name] for name in classes] if parts.keys() >= set(classes) else None


def _wrap(
    backbone: nn.Module,
    source: Manifest,
    settings: TrainSettings,
    classes: Sequence[str],
    tunes_prompts: bool = True,
    **options: Any,
) -> PromptedModel:
    return wrap_with_view_prompts(
        backbone,
        [SHARED_VIEW] if settings.shared_prompt else source.views,
        num_tokens=2 * tunes_prompts if settings.tokens is None else settings.tokens,
        level=settings.level.lower()
        if settings.level.isalpha()
        else settings.numbers("level", int),
        joint=settings.joint,
        dropout=settings.prompt_dropout,
        classes=classes,
        **options,
    )


def rewrapped(run: Run, source: Manifest, settings: TrainSettings) -> Run:
    """A copy of a run's trained backbone with new prompts, to repeat stage 2 on."""
    torch.manual_seed(settings.seed)
    model = _wrap(
        copy.deepcopy(run.model.backbone),
        source,
        settings,
        run.classes,
        preprocessing=run.preprocessing,
    )
    model.class_parts = run.model.class_parts
    return Run(model, footprint=run.footprint)


def _aspect(rows: Sequence[Row], sample: int = 15) -> float:
    """The median height of the rows' pictures, as a share of their width."""
    shapes = []
    for row in rows[:: -(-len(rows) // sample)]:
        with open_row(row) as video:
            shapes.append(video.size[0] / video.size[1])
    return statistics.median_low(shapes)


def start_run(source: Manifest, settings: TrainSettings) -> Run:
    """An untrained run. Its head needs gradients if it is new."""
    if settings.is_frozen and settings.lora:
        raise InputError("--lora belongs to stage 1, which --stage views leaves out.")
    torch.manual_seed(settings.seed)
    size = settings.numbers("size", int, (1, 2))
    backbone, preprocessing = load_backbone(
        settings.backbone_name,
        num_frames=settings.frames,
        size=size and (size[0], size[-1]),
        mean=settings.numbers("mean", float, (3,)),
        std=settings.numbers("std", float, (3,)),
        framewise=settings.is_frozen,
        aspect=None if size else _aspect(source.rows),
    )
    origin, labels = origin_of(backbone), sorted({str(row.label) for row in source.rows})
    known = (origin and origin.classes) or []
    keeps_head = settings.is_frozen and set(map(speller(known), labels)) <= set(known)
    # With no prompts to tune, the only thing left to train is a new head.
    keeps_head = keeps_head and settings.tokens != 0
    if not keeps_head and len(labels) < 2:
        raise InputError(f"{source.path} has only the label {labels[0]!r}. Training needs two.")
    if not keeps_head:
        new_classifier(host_of(backbone), len(labels))
        preprocessing = preprocessing.for_a_new_head()
    rate = preprocessing.rate
    preprocessing = replace(
        preprocessing,
        flip=preprocessing.flip if settings.flip is None else settings.flip,
        seconds=preprocessing.num_frames / rate if rate else median_seconds(source.rows),
        still=tuple(map(speller(known if keeps_head else ()), still_classes(source.rows))),
    )

    masks = None
    if not settings.is_frozen and settings.masks != "off" and any(r.boxes for r in source.rows):
        side = settings.mask_size or max(1, round(MASK_SHARE * min(preprocessing.size)))
        masks = MaskPrompts(side, settings.masks)
    model = _wrap(
        backbone,
        source,
        settings,
        known if keeps_head else labels,
        keeps_head or not settings.is_frozen or bool(settings.epochs or settings.view_epochs),
        masks=masks,
        preprocessing=preprocessing,
        train_head=not keeps_head,
    )
    if settings.lora:
        model.add_lora(settings.lora)
    model.class_parts = _class_parts(respelled(source, model).rows, model.classes or ())
    folder = Path(settings.backbone_name)
    name = folder.name if folder.exists() else settings.backbone_name
    used = {
        "backbone": name,
        "stage": "views" if settings.is_frozen else "all",
        "tokens": model.view_prompts.num_tokens,
    }
    run = Run(model, {"train": asdict(settings) | used}, {}, footprint(source.rows))
    run.remember(read_record(folder, "footprint"))
    return run


def _is_new(run: Run) -> bool:
    """Whether the run's head has yet to learn."""
    return any(parameter.requires_grad for parameter in run.model.backbone.parameters())


def learn(
    run: Run,
    source: Manifest,
    settings: TrainSettings,
    runtime: Runtime,
    checkpoints: Path | None = None,
    *,
    actions: bool = True,
    old_classifier: nn.Module | None = None,
) -> None:
    """Run the stages in their order. Without `actions`, stage 1 is taken as done."""
    model, rows = run.model, respelled(source, run.model).rows
    labels, augmentation = label_ids(rows, run.classes), run.augmentation(settings)
    views = [SHARED_VIEW if settings.shared_prompt else row.view for row in rows]
    first = run.stages(settings, runtime, checkpoints)
    later = first.tuned(epochs=settings.view_epochs or settings.epochs, learning_rate=None)
    second = later.tuned(learning_rate=settings.view_learning_rate)
    warms = not settings.is_frozen if settings.starter is None else settings.starter

    if settings.is_frozen and _is_new(run):
        moments = [row.moment or index for index, row in enumerate(rows)]
        boxed = run.clips(rows, boxes=True, cache_bytes=0)
        examples = Examples(
            run.inputs(rows, cache_bytes=0),
            run.inputs(rows, augmentation=augmentation),
            labels,
            views,
            group_numbers(moments, len(rows)),
            Boxes(boxed, run.preprocessing) if any(row.boxes for row in rows) else None,
        )
        copies = sum(KINDS.values()) * (settings.simulate and isinstance(model.host, Framewise))
        if model.feature_cache is None or second.tuning.epochs:
            passes = len(rows) * (1 + copies + 5 * (second.tuning.epochs or 0))
            announce(model, runtime, passes, settings)
        weight = settings.cross_view_weight
        options: Any = {"simulate": settings.simulate, "old_classifier": old_classifier}
        for line in learn_frozen(model, examples, second, weight, **options):
            runtime.say(line)
    else:
        clips = run.clips(rows, augmentation=augmentation, boxes=model.masks is not None)
        stage_1 = (
            LORA
            if settings.lora
            else FROM_SCRATCH
            if settings.backbone_name == TINY
            else FINE_TUNING
        )
        stage_2 = VIEWS if settings.is_frozen else VIEWS_AFTER_ACTIONS
        actions = actions and not settings.is_frozen
        passes = len(rows) * (  # Each epoch's cost, in forward passes of a clip.
            3 * actions * stage_1.epochs(first.tuning, len(rows))
            + 4 * stage_2.epochs(second.tuning, len(rows))
        )
        sampled = min(len(rows), WARM_START.clips)
        passes += 2 * warms * sampled * WARM_START.epochs(later.tuning, sampled)
        thinned = 1 - stage_1.dropout(first.tuning) * model.host.takes_any_patches
        announce(model, runtime, passes * thinned, settings)
        if actions:
            objective = LearnActions(model, labels, settings.label_smoothing, not settings.lora)
            first.learn(
                "stage 1", objective, clips, replace(stage_1, weight_decay=settings.weight_decay)
            )
        view_ids = model.view_prompts.ids(views, len(views))
        prompts = LearnViews(
            model, labels, view_ids, settings.cross_view_weight, settings.cross_view
        )
        if model.view_prompts.num_tokens:
            second.learn("stage 2", prompts, clips, stage_2)
        part = random_parts(len(rows), settings.seed)[0].tolist()
        own = [views[index] for index in part]
        plain = Chosen(run.inputs(rows, cache_bytes=0), part)
        record_sources(model, plain, own, read(model, plain, own, runtime, raw=True), runtime)
    if warms:
        learn_warm_start(run, rows, settings, later)


def _with_added_cameras(name: str) -> PromptedModel | None:
    """The model of the run that `name` is, if it is one and cameras have been added to it."""
    source = Source(name.removeprefix("transformers/"))
    if holds_adapter(source) and (config := read_config(source)).views != config.sources:
        return load_pretrained(name)
    return None


def _inherit_cameras(run: Run, earlier: PromptedModel, is_frozen: bool, runtime: Runtime) -> None:
    model, theirs = run.model, earlier.view_prompts
    added = [name for name in theirs.views if name not in theirs.sources + model.views]
    if not is_frozen or earlier.preprocessing != model.preprocessing:
        runtime.say(
            f"{listed(added)} must be adapted again, since this run's features will be different. "
            "To keep added cameras, use --stage views, and the same frames and size."
        )
        return
    take_cameras(model, theirs, added, with_heads=True)
    with torch.no_grad():  # The cameras were matched to the features under these tokens.
        for name in model.view_prompts.sources:
            tokens, _ = theirs(theirs.ids(name if name in theirs.sources else None, 1))
            for layer, values in tokens.items():
                model.view_prompts[name].tokens[str(layer)].copy_(values[0])


def train(
    source: Manifest,
    settings: TrainSettings,
    runtime: Runtime,
    checkpoints: Path | None = None,
    cache: Path | None = None,
) -> Run:
    """Train on the rows from `source_rows`, going on from any `checkpoints` of the same job."""
    earlier = _with_added_cameras(settings.backbone_name)
    if earlier is not None and settings.is_frozen:
        prompts = earlier.view_prompts
        level = ",".join(map(str, prompts.widths)) or settings.level
        settings = replace(settings, tokens=prompts.num_tokens, level=level)
    run = start_run(source, settings)
    runtime.say(
        f"Training on {len(source.rows):,} clips of {len(run.classes)} classes from "
        f"{', '.join(source.views)}, on {runtime}."
    )
    run.model.cache_features(cache)
    if earlier is not None:
        _inherit_cameras(run, earlier, settings.is_frozen, runtime)
    old_classifier = None if earlier is None else earlier.host.classifier
    learn(run, source, settings, runtime, checkpoints, old_classifier=old_classifier)
    return run
