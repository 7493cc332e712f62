"""`adapt`: adding a camera to a wrapped model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.adaptation.default import Adapting
from pov_prompts.adaptation.evidence import Footage, Teacher
from pov_prompts.adaptation.methods import NAMES, PUBLISHED
from pov_prompts.adaptation.published import method_named
from pov_prompts.adaptation.result import Adaptation
from pov_prompts.backbones.weights.install import count_classes
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.appearance import appearances, check_sample
from pov_prompts.training.feed import Items
from pov_prompts.training.items import group_numbers, inputs_of, label_tensor
from pov_prompts.training.jitter import Jittered
from pov_prompts.training.reading import Chosen, runtime_for
from pov_prompts.training.stages import Stages, modes_kept
from pov_prompts.training.tuning import Tuning


def _usable(footage: Footage, method: str) -> tuple[Footage, str]:
    """The part of the footage that a method learns from, and the method's own name."""
    if method not in NAMES:
        raise InputError(f"Unknown method {method!r}. Choose from {listed(NAMES)}.")
    has_labels = bool(footage.labelled())
    if method == "paper":
        method = "finetune" if has_labels else "infomax"
    needs_labels = method == "labels" or (method in PUBLISHED and method_named(method).needs_labels)
    if method != "auto" and needs_labels != has_labels:
        how = "needs labels: pass" if needs_labels else "reads no labels: leave out"
        raise InputError(f"The method {method!r} {how} labels=, --labels or --shots.")
    if method == "pairs" and not footage.teachers:
        raise InputError("The method 'pairs' needs known cameras' clips of the same events.")
    return footage if method in ("auto", "pairs") else replace(footage, teachers={}), method


def adapt_footage(
    model: PromptedModel, footage: Footage, stages: Stages, method: str, *, guarded: bool = True
) -> Adaptation:
    """`adapt`, on given stages. If `guarded`, a published method that collapses is undone."""
    footage, method = _usable(footage, method)
    name, prompts, labelled = footage.view, model.view_prompts, len(footage.labelled())
    if name in prompts.sources or name in footage.teachers:
        raise InputError(
            f"The model already has the view {name!r}, as a source view or a teacher. Its views "
            f"are {listed(model.views)}. Give the new camera a name of its own."
        )
    for teacher in footage.teachers:
        prompts.index(teacher)
    has_logits = labelled if model.is_opaque else (count_classes(model.host) or 0) > 1
    if not (footage.teachers or model.classes or has_logits):
        raise InputError(
            "This model has no classes, so it can only adapt to teachers. If its outputs are class "
            "scores, wrap it with classes=."
        )
    if method in PUBLISHED and not stages.tuning.refine:
        raise InputError(f"{method!r} is made of gradient steps, so it cannot go without refining.")
    result = Adaptation(
        name, len(footage.clips), len(footage.paired()), labelled, list(footage.teachers)
    )
    with modes_kept(model):
        for teacher in filter(appearances(model).__contains__, footage.teachers):
            clips, places = footage.teachers[teacher]
            check = check_sample(model, Chosen(clips, [*places.values()]), teacher, stages.runtime)
            result.wrong_cameras += [] if check.ok else [str(check)]
        if is_new := name not in model.views:
            model.add_view(name)
        view = prompts[name]
        try:
            if method in PUBLISHED:
                result.reason = method_named(method)(model, footage, stages).run(method, guarded)
                result.kept = "start" if result.reason else method
            elif (better := Adapting(model, footage, stages, result).run()) is not None:
                result.replaced, view = view.head is not None, better
        except BaseException:
            if is_new:
                model.drop_view(name)
            raise
        finally:
            if name in model.views:
                prompts[name] = view
    return result


def _beside(model: PromptedModel, clips: Any, name: str, count: int, precision: str) -> Teacher:
    """Clips that go with the new camera's `count` clips, item for item or as a mapping."""
    inputs = inputs_of(model, clips, name, precision)
    if not isinstance(clips, Mapping) and len(clips) != count:
        raise InputError(
            f"{name} has {len(clips):,} clips and the new camera has {count:,}. Item i of each "
            "must show the same moment."
        )
    indices = [int(index) for index in clips] if isinstance(clips, Mapping) else range(count)
    if outside := [index for index in indices if not 0 <= index < count]:
        raise InputError(f"{name} has the key {outside[0]}, but the clips are 0 to {count - 1}.")
    return Teacher(inputs, dict(zip(indices, indices, strict=True)))


def adapt(
    model: PromptedModel,
    view: str,
    clips: Items,
    *,
    teachers: Mapping[str, Items] | None = None,
    labels: Any = None,
    groups: Any = None,
    refine: bool = True,
    method: str = "auto",
    augmented: Items | None = None,
    rank: int | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    accumulation: int = 1,
    seed: int = 0,
    precision: str = "float32",
    workers: int = 0,
) -> Adaptation:
    """Add a camera to `model`, in place, or fit one that was added before to more evidence.

    With labels or teachers, a change is kept only if it does better on held-out clips. No other
    view's output changes, except under the published methods that train the backbone.

    Args:
        clips: A tensor `[N, ...]` of the model's inputs, or a map-style `Dataset` whose items are
            inputs, tuples that start with one, or dicts that hold one.
        teachers: Known views' clips, of which item i shows the same moment as in `clips`. One that
            missed some moments can be a mapping from index to input.
        labels: Every clip's class, with None where there is none, or a mapping from a clip's index
            to its class. A class is an index or a name.
        groups: Each clip's take. The check keeps a take whole; without them, it keeps neighbouring
            clips together while they look alike.
        refine: Whether to train the view's prompts to match its teachers. Without that, adapting
            takes one pass over the clips.
        method: `"auto"`, or `"tent"`, `"shot"`, `"aad"` or `"paper"`.
        augmented: For gradient steps, the same clips under your own random augmentation. By default
            they are zoomed, turned and shifted a little and, unless the backbone relies on colour,
            their colour channels are shuffled.
        rank: Of the view's bottleneck adapter.
        epochs: For gradient steps, like `learning_rate`, `batch_size` and `accumulation`.
        precision: `"auto"`, `"bfloat16"` or `"float16"` turn on autocast.
        workers: Processes that load clips.
    """
    if not isinstance(model, PromptedModel):
        raise InputError("adapt takes a wrapped model. Call wrap_with_view_prompts first.")
    clips = inputs_of(model, clips, precision=precision)
    count = len(clips)
    if augmented is None:  # Only a known host's last two axes are sure to be a picture's.
        augmented = clips if model.is_opaque else Jittered(clips)
    else:
        augmented = _beside(model, augmented, "augmented", count, precision).clips
    footage = Footage(
        view,
        clips,
        augmented,
        label_tensor(labels, count, model.classes).cpu(),
        {
            name: _beside(model, given, f"The teacher {name!r}", count, precision)
            for name, given in (teachers or {}).items()
        },
        None if groups is None else group_numbers(groups, count).cpu(),
    )
    tuning = Tuning(epochs, batch_size, learning_rate, accumulation, seed, refine=refine, rank=rank)
    stages = Stages(runtime_for(model, precision, workers), tuning)
    return adapt_footage(model, footage, stages, method)
