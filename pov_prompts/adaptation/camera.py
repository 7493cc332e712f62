"""`adapt`: adding a camera to a wrapped model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.adaptation.by_name import adapt_published
from pov_prompts.adaptation.evidence import Footage
from pov_prompts.adaptation.methods import NAMES, PUBLISHED
from pov_prompts.adaptation.result import Adaptation
from pov_prompts.adaptation.supervised import Supervised
from pov_prompts.adaptation.trial import Refinement
from pov_prompts.adaptation.unlabelled import adapt_unlabelled
from pov_prompts.backbones.weights.install import count_classes
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.feed import Items
from pov_prompts.training.jitter import Jittered
from pov_prompts.training.reading import runtime_for
from pov_prompts.training.stages import Stages, modes_kept
from pov_prompts.training.tuning import Tuning


def usable(footage: Footage, method: str) -> tuple[Footage, str]:
    """The part of the footage that a method learns from, and the method's own name."""
    if method not in NAMES:
        raise InputError(f"Unknown method {method!r}. Choose from {listed(NAMES)}.")
    if method == "paper":
        method = "finetune" if footage.labels else "infomax"
    needs_labels = method == "labels" or (method in PUBLISHED and PUBLISHED[method].needs_labels)
    if method != "auto" and needs_labels != bool(footage.labels):
        raise InputError(
            "Labels (--labels or --shots) and the methods 'labels' and 'finetune' need each other."
        )
    if method == "pairs" and not footage.teachers:
        raise InputError("'pairs' needs known cameras' clips of the same events.")
    return footage if method in ("auto", "pairs") else replace(footage, teachers={}), method


def adapt_footage(
    model: PromptedModel,
    footage: Footage,
    stages: Stages,
    method: str = "auto",
    refinement: Refinement | None = None,
    *,
    guarded: bool = True,
) -> Adaptation:
    """`adapt`, on given stages. If `guarded`, a published method that collapses is undone."""
    (footage, method), refinement = usable(footage, method), refinement or Refinement()
    view, prompts = footage.view, model.view_prompts
    if view in prompts.sources or view in footage.teachers:
        raise InputError(
            f"The model already has the view {view!r}, as a source view or a teacher. Its views "
            f"are {listed(model.views)}. Give the new camera a name of its own."
        )
    for teacher in footage.teachers:
        prompts.index(teacher)
    supervised = bool(footage.teachers or footage.labels)
    classify = bool(model.classes or footage.labels)
    has_classifier = not model.is_opaque and (count_classes(model.host) or 0) > 1
    if not (
        footage.teachers or has_classifier or model.classes or (footage.labels and model.is_opaque)
    ):
        raise InputError(
            "This model has no classes, so it can only adapt to teachers. If its outputs are class "
            "scores, wrap it with classes=."
        )
    if method in PUBLISHED and not refinement.allowed:
        raise InputError(f"{method!r} is made of gradient steps, so it cannot go without refining.")
    paired = footage.paired()
    result = Adaptation(
        view, len(footage.clips), len(paired), len(footage.labels), list(footage.teachers)
    )
    is_new = view not in model.views
    with modes_kept(model):
        if is_new:
            model.add_view(view)
        try:
            if method in PUBLISHED:
                adapt_published(model, footage, method, refinement, stages, result, guarded)
            elif supervised:
                Supervised(model, footage, refinement, stages, classify).adapt(result)
            else:
                adapt_unlabelled(model, footage, refinement, stages, result)
        except BaseException:
            if is_new:
                model.drop_view(view)
            raise
    return result


def adapt(
    model: PromptedModel,
    view: str,
    clips: Items,
    *,
    teachers: Mapping[str, Items] | None = None,
    labels: Mapping[int, int] | None = None,
    refine: bool = True,
    method: str = "auto",
    augmented: Items | None = None,
    rank: int | None = None,
    precision: str = "float32",
    workers: int = 0,
    **tuning: Any,
) -> Adaptation:
    """Add a camera to `model`, in place, or fit one that was added before to more evidence.

    With labels or teachers, a change is kept only if it does better on held-out clips. No other
    view's output changes, except under the published methods that train the backbone.

    Args:
        clips: A tensor `[N, ...]` of the model's inputs, or a map-style `Dataset` of single inputs.
        teachers: Known views' clips, of which item i shows the same moment as in `clips`. One that
            missed some moments can be a mapping from index to input.
        labels: Class indices for any of the clips, by index.
        refine: Whether gradient steps may be tried. Without them, adapting takes one pass.
        method: `"auto"`, or `"tent"`, `"shot"`, `"aad"` or `"paper"`.
        augmented: For refining, the same clips under your own random augmentation. By default
            they are zoomed and shifted a little.
        rank: Of the view's bottleneck adapter.
        precision: `"auto"`, `"bfloat16"` or `"float16"` turn on autocast.
        workers: Processes that load clips.
        **tuning: For refining: `epochs`, `learning_rate`, `batch_size`, `accumulation`, `seed`.
    """
    if not isinstance(model, PromptedModel):
        raise InputError("adapt takes a wrapped model. Call wrap_with_view_prompts first.")
    if augmented is None:  # Only a known host's last two axes are sure to be a picture's.
        augmented = clips if model.is_opaque else Jittered(clips)
    footage = Footage(view, clips, augmented, teachers or {}, {} if labels is None else labels)
    stages = Stages(runtime_for(model, precision, workers), Tuning(**tuning))
    return adapt_footage(model, footage, stages, method, Refinement(refine, rank))
