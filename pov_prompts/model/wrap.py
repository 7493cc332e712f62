"""Giving a backbone view prompts."""

from collections.abc import Sequence

import torch
from torch import nn

from pov_prompts._utils.errors import InputError
from pov_prompts.backbones.origin import origin_of
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.backbones.weights.install import count_classes, new_classifier
from pov_prompts.backbones.weights.names import is_lora, named_weights, share_weights
from pov_prompts.backbones.weights.snapshot import Snapshot
from pov_prompts.hosts import Host, host_of
from pov_prompts.hosts.probe import verify
from pov_prompts.method.masking import MaskPrompts
from pov_prompts.method.prompts import MAX_VIEWS, JointPrompt, ViewPrompts
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.model.undo import Undo


def checked_host(backbone: nn.Module) -> Host:
    if any(isinstance(module, PromptedModel) for module in backbone.modules()):
        raise InputError("This model already has view prompts. Pass model.unwrap() instead.")
    return host_of(backbone)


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


def assemble(
    backbone: nn.Module,
    prompts: ViewPrompts,
    masks: MaskPrompts | None,
    base_snapshot: Snapshot,
    undo: Undo,
) -> PromptedModel:
    """Check the backbone against itself, freeze it, and put the parts together."""
    host, training = host_of(backbone), backbone.training
    host.prepare()
    try:
        backbone.eval()
        verify(host)
    except InputError:
        undo.restore()
        raise
    for name, parameter in backbone.named_parameters():
        parameter.requires_grad_(is_lora(name) or "modules_to_save" in name)
    # Prompts stay in full precision beside a half-precision host, or small steps would be lost.
    weight = next(backbone.parameters())
    for module in filter(None, (prompts, masks)):
        module.to(weight.device, torch.promote_types(weight.dtype, torch.float32))
    return PromptedModel(backbone, prompts, masks, base_snapshot, undo).train(training)


def wrap_with_view_prompts(
    backbone: nn.Module,
    views: int | Sequence[str] = 4,
    *,
    num_tokens: int = 2,
    level: str | Sequence[int] = "block",
    joint: JointPrompt | str = "mean",
    dropout: float = 0.0,
    masks: MaskPrompts | None = None,
    train_head: bool = False,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
) -> PromptedModel:
    """Freeze `backbone` in place, and give it a few learned tokens for each camera view.

    Args:
        views: Names, or a count, which gives `view0`, `view1` and so on.
        num_tokens: Tokens for each view at each prompted layer.
        level: Which layers get new prompts: `"model"` (the first), `"block"` (the first of each
            stage), `"layer"` (all), or a list of indices.
        joint: How to combine the views' prompts for an unseen camera: `"mean"` or `"sum"`.
        dropout: On the prompts, in training.
        masks: Masking prompts, applied in training when a call has `boxes`.
        train_head: Whether the classifier trains too. It is then saved with the prompts.
        classes: The outputs' names. If the head has another size, a new one is made and trains,
            on a twin of the backbone that shares its other weights.
        preprocessing: Saved with the adapter. A model from `load_backbone` brings its own.
    """
    host = checked_host(backbone)
    if isinstance(views, str):
        raise InputError(f"views takes a list of names or a count, such as [{views!r}].")
    if isinstance(views, int):
        views = [f"view{index}" for index in range(min(views, MAX_VIEWS + 1))]
    prompts = ViewPrompts(views, prompt_widths(host, level), num_tokens, joint, dropout)
    origin, undo = origin_of(backbone), Undo(backbone)
    snapshot = origin.snapshot if origin else Snapshot.of(named_weights(backbone))
    if classes is not None and len(classes) != count_classes(host):
        backbone, train_head = share_weights(backbone), True
        host = host_of(backbone)
        new_classifier(host, len(classes))
    if train_head and count_classes(host) is None:
        raise InputError("This model has no classifier to train. Pass classes= to give it one.")

    model = assemble(backbone, prompts, masks, snapshot, undo)
    if train_head and host.classifier is not None:
        host.classifier.requires_grad_(True)
    if classes is None and origin and not train_head:
        classes = origin.classes if len(origin.classes or ()) == count_classes(host) else None
    model.classes = None if classes is None else list(classes)
    model.preprocessing = preprocessing or (origin.preprocessing if origin else None)
    return model
