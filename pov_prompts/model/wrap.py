"""Giving a backbone view prompts."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import torch
from torch import nn

from pov_prompts._utils.errors import InputError
from pov_prompts.backbones.origin import origin_of
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.backbones.weights.install import count_classes, is_untrained, new_classifier
from pov_prompts.backbones.weights.names import is_lora, named_weights
from pov_prompts.backbones.weights.snapshot import Snapshot
from pov_prompts.hosts import Host, host_of
from pov_prompts.hosts.opaque.host import Opaque
from pov_prompts.hosts.opaque.wiring import Wiring, guess_classifier
from pov_prompts.hosts.probe import verify
from pov_prompts.hosts.registry import without_peft
from pov_prompts.method.choices import MAX_VIEWS
from pov_prompts.method.masking import MaskPrompts
from pov_prompts.method.prompts import JointPrompt, ViewPrompts
from pov_prompts.model.baseline import Baseline
from pov_prompts.model.checks import check_backbone
from pov_prompts.model.claim import Claim, Undo
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.model.twins import twin_of


def _verify(host: Host, prompted: Collection[int]) -> None:
    modes = Undo(host.model)
    try:
        host.prepare()
        host.model.eval()
        verify(host, prompted)
    finally:
        modes.restore()


def _host_or_opaque(backbone: nn.Module, wiring: Wiring, classes: Sequence[str] | None) -> Host:
    """For `num_tokens=0`: the model's own host if it passes the check, and else the opaque one."""
    if not (wiring.features or wiring.classifier):
        with suppress(InputError):
            host = host_of(backbone)
            _verify(host, ())
            return host
    model = without_peft(backbone)
    wiring.classifier = wiring.classifier or guess_classifier(model, len(classes or ()) or None)
    wiring.check(model)
    return Opaque(model, wiring)


def prompt_widths(host: Host, level: str | Sequence[int]) -> dict[int, int]:
    """The layers that `level` names, each with the width of its input."""
    every = range(len(host.blocks))
    if isinstance(level, str):
        layers = {"model": [0], "block": host.stage_starts(), "layer": every}.get(level, [])
    else:
        layers = level
    if not layers or not set(layers) <= set(every):
        raise InputError(
            f"The level must be 'model', 'block', 'layer' or a list of layers from 0 to "
            f"{len(every) - 1}, not {level!r}."
        )
    return {layer: host.width(layer) for layer in every if layer in layers}


def baseline_of(backbone: nn.Module, now: Snapshot | None = None) -> Baseline:
    """What saving compares the backbone with. `now` is its current snapshot, if already taken."""
    origin, weights = origin_of(backbone), named_weights(backbone)
    if origin and origin.base.weights is None:  # It will be saved whole.
        return Baseline(origin.snapshot, {})
    now = now or Snapshot.of(weights)
    return Baseline.of(weights, now, origin.snapshot if origin else now)


def assemble(
    backbone: nn.Module,
    host: Host,
    prompts: ViewPrompts,
    masks: MaskPrompts | None,
    baseline: Baseline,
    claim: Claim,
) -> PromptedModel:
    """Check that the host reproduces the backbone's output, freeze it, and build the wrapper."""
    if not isinstance(host, Opaque):
        _verify(host, prompts.widths)
    elif masks is not None:
        raise InputError("Masking prompts need a known host, whose input has a known layout.")
    for name, parameter in backbone.named_parameters():
        parameter.requires_grad_(is_lora(name) or "modules_to_save" in name)
    weight = next((p for p in backbone.parameters() if p.is_floating_point()), torch.zeros(()))
    for module in filter(None, (prompts, masks)):
        module.to(weight.device, weight.dtype)
    model = PromptedModel(backbone, host, prompts, masks, baseline, claim)
    return model.train(backbone.training)


def wrap_with_view_prompts(
    backbone: nn.Module,
    views: int | Sequence[str] = 4,
    *,
    num_tokens: int = 2,
    level: str | Sequence[int] = "block",
    joint: JointPrompt | str = "mean",
    dropout: float = 0.0,
    masks: MaskPrompts | None = None,
    train_head: bool | None = None,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    features: Sequence[str] | None = None,
    classifier: str | None = None,
) -> PromptedModel:
    """Freeze `backbone` in place, and give it a few learned tokens for each camera view.

    A backbone that is already wrapped is left alone: the new wrapper gets a copy that shares its
    frozen weights.

    Args:
        views: Names, or a count, which gives `view0`, `view1` and so on.
        num_tokens: Tokens for each view at each prompted layer. With 0, any `nn.Module` can be
            wrapped, so that `adapt` can give it views.
        level: Which layers get new prompts: `"model"` (the first), `"block"` (the first of each
            stage), `"layer"` (all), or a list of indices.
        joint: How to combine the views' prompts for an unseen camera: `"mean"`, `"sum"` or a
            `JointPrompt`.
        dropout: On the prompts, in training.
        masks: Masking prompts, applied in training when a call has `boxes`.
        train_head: Whether the classifier trains too, and is saved with the prompts. By default
            it does if `classes` or `load_backbone` has just made it.
        classes: The outputs' names. If the head has another size, a new one is made, on a copy of
            the backbone that shares its other weights.
        preprocessing: Saved with the adapter. A model from `load_backbone` brings its own.
        features: With `num_tokens=0`, the modules whose outputs a view's head reads, as
            `named_modules` names them. By default they are found automatically.
        classifier: With `num_tokens=0`, the linear layer behind the main output. It is needed
            only to replace or train one of several output layers.
    """
    check_backbone(backbone)
    if num_tokens and (features or classifier):
        raise InputError("features and classifier apply only with num_tokens=0.")
    named = [features] if isinstance(features, str) else list(features or ())
    wiring = Wiring(classifier, features=named)
    host = host_of(backbone) if num_tokens else _host_or_opaque(backbone, wiring, classes)
    if isinstance(views, str):
        raise InputError(f"views takes a list of names or a count, such as [{views!r}].")
    if isinstance(views, int):
        views = [f"view{index}" for index in range(min(views, MAX_VIEWS + 1))]
    widths = prompt_widths(host, level) if num_tokens else {}
    prompts = ViewPrompts(views, widths, num_tokens, joint, dropout)
    origin, baseline = origin_of(backbone), baseline_of(backbone)
    # An opaque model may have no linear classifier. `classes` then only names its outputs.
    has_place = not isinstance(host, Opaque) or host.classifier is not None
    resized = classes is not None and has_place and len(classes) != count_classes(host)
    if train_head is None:
        train_head = resized or is_untrained(host.classifier)
    if train_head and not resized and count_classes(host) is None:
        raise InputError("This model has no classifier to train. Pass classes= to give it one.")

    wiring.committed = bool(classifier or resized or train_head)
    with Claim(backbone, host.classifier) as claim:
        lora = [name for name in named_weights(backbone) if is_lora(name)]
        backbone = twin_of(claim.backbone, copied=lora) if resized else claim.backbone
        host = host.on(without_peft(backbone))
        if resized and classes is not None:
            new_classifier(host, len(classes))
        model = assemble(backbone, host, prompts, masks, baseline, claim)
    if train_head and host.classifier is not None:
        host.classifier.requires_grad_(True)
    if classes is None and origin and not train_head:
        classes = origin.classes if len(origin.classes or ()) == count_classes(host) else None
    model.classes = None if classes is None else list(classes)
    if preprocessing is None and origin:
        preprocessing = origin.preprocessing.for_a_new_head() if resized else origin.preprocessing
    model.preprocessing = preprocessing
    return model
