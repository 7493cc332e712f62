"""Putting a new head, or stored tensors, into a backbone."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.backbones.weights.lora import inject_lora, lora_scales
from pov_prompts.backbones.weights.names import named_layers, named_weights
from pov_prompts.backbones.weights.snapshot import Snapshot
from pov_prompts.hosts import Host, host_of
from pov_prompts.hosts.framewise import Framewise
from pov_prompts.hosts.layers import Layers
from pov_prompts.method import motion

MAX_CLASSES = 200_000


def count_classes(host: Host) -> int | None:
    return getattr(host.classifier, "out_features", None)


@torch.no_grad()
def _head_width(host: Host) -> int:
    if (width := getattr(host.classifier, "in_features", None)) is not None:
        return width
    if isinstance(host, Framewise):
        return host.pooled_width + motion.SIZE
    clip = next(host.model.parameters()).new_zeros(1, *host.trial_shape)
    return host.features(Layers(), clip).shape[-1]


def new_classifier(host: Host, num_classes: int, *, bias: bool = True) -> None:
    """Give the model a new, randomly initialised linear classifier."""
    if host.classifier_name is None:
        raise InputError(f"This {type(host.model).__name__} has no place for a classifier.")
    if not 1 <= num_classes <= MAX_CLASSES:
        raise InputError(f"A head must have 1 to {MAX_CLASSES:,} classes, not {num_classes:,}.")
    weight = next(host.model.parameters())
    classifier = nn.Linear(_head_width(host), num_classes, bias, weight.device, weight.dtype)
    nn.init.normal_(classifier.weight, std=0.01)
    vars(classifier)["as_drawn"] = Snapshot.of(named_weights(classifier))
    host.set_classifier(classifier.train(host.model.training))


def is_untrained(classifier: nn.Module | None) -> bool:
    """Whether this came from `new_classifier`, and still has its initial weights."""
    if classifier is None or (drawn := getattr(classifier, "as_drawn", None)) is None:
        return False
    return not Snapshot.of(named_weights(classifier)).changed_since(drawn)


def copy_tensors(
    targets: Mapping[str, Tensor], tensors: Mapping[str, Tensor], *, complete: bool
) -> None:
    """Copy every tensor, or raise before copying any. With `complete`, none may be missing."""
    unknown = sorted(tensors.keys() - targets.keys())
    missing = sorted(targets.keys() - tensors.keys()) if complete else []
    if unknown or missing:
        raise InputError(
            f"The stored tensors do not fit the model. Not in the model: {listed(unknown)}. "
            f"Not in the file: {listed(missing)}."
        )
    for name, tensor in tensors.items():
        if tensor.shape != targets[name].shape:
            raise InputError(
                f"The stored {name} has shape {tuple(tensor.shape)}, but the model's has "
                f"{tuple(targets[name].shape)}."
            )
    with torch.no_grad():
        for name, tensor in tensors.items():
            targets[name].copy_(tensor)


def install(
    backbone: nn.Module,
    tensors: Mapping[str, Tensor],
    lora: Mapping[str, float] | None = None,
    *,
    complete: bool = False,
    host: Host | None = None,
) -> None:
    """Load `tensors`, first resizing the head and adding LoRA layers as they require.

    A failure can leave the backbone half changed, so pass a copy, never the user's own model.
    """
    host = host or host_of(backbone)
    host.make_room(tensors)
    head = tensors.get(f"{host.classifier_name}.weight")
    if head is not None and head.ndim == 2 and len(head) != count_classes(host):
        if head.shape[1] != (width := _head_width(host)):
            raise InputError(f"The stored head takes {head.shape[1]} features, not {width}.")
        new_classifier(host, len(head), bias=f"{host.classifier_name}.bias" in tensors)
    present = lora_scales(backbone)
    if present and present != lora:
        raise InputError(
            "The backbone has other LoRA layers than the adapter. "
            "Load the adapter on a backbone without LoRA."
        )
    if lora and not present:
        layers = named_layers(backbone)
        for name in lora:
            layer, down = layers.get(name), tensors.get(f"{name}.lora_A.weight")
            fits = (
                isinstance(layer, nn.Linear)
                and down is not None
                and down.shape[1:] == (layer.in_features,)
            )
            if not fits or f"{name}.lora_B.weight" not in tensors:
                raise InputError(f"The adapter's LoRA on {name!r} is incomplete or has no layer.")
        inject_lora(backbone, {name: len(tensors[f"{name}.lora_A.weight"]) for name in lora}, lora)
    copy_tensors(named_weights(backbone), tensors, complete=complete)
