"""Twins: copies of a backbone that share its weights, so several wrappers take little memory."""

import copy
from collections.abc import Collection

from torch import Tensor, nn

from pov_prompts._utils.errors import InputError, brief
from pov_prompts.backbones.weights.names import is_lora, named_weights


def _copy(backbone: nn.Module, substitutes: dict[int, Tensor]) -> nn.Module:
    """A deep copy, in which each tensor whose `id` is in `substitutes` is replaced, not copied."""
    for module in backbone.modules():  # Pruning leaves computed weights, which cannot be copied.
        computed = (t for t in vars(module).values() if isinstance(t, Tensor) and not t.is_leaf)
        substitutes |= {id(tensor): tensor.detach() for tensor in computed}
    try:
        return copy.deepcopy(backbone, substitutes)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"This needs a copy of the {type(backbone).__name__}, which PyTorch cannot make: "
            f"{brief(error)}"
        ) from error


def twin_of(backbone: nn.Module, *, copied: Collection[str] = ()) -> nn.Module:
    """Copy the modules, but share the tensors other than those named in `copied`.

    It can be given its own classifier or LoRA layers.
    """
    weights = named_weights(backbone).items()
    return _copy(backbone, {id(t): t for name, t in weights if name not in copied})


def independent_twin(backbone: nn.Module, classifier: nn.Module | None) -> nn.Module:
    """A twin with its own flags, dtype and device, on the same memory for the frozen weights.

    It has copies of the buffers, the classifier, any LoRA and whatever else trains.
    """
    head = set() if classifier is None else set(classifier.parameters())
    aliases: dict[int, Tensor] = {
        id(p): nn.Parameter(p.detach(), requires_grad=False) if type(p) is nn.Parameter else p
        for name, p in backbone.named_parameters()
        if not (p.requires_grad or p in head or is_lora(name))
    }
    return _copy(backbone, aliases)
