"""Twins: backbones that share weight tensors, so that several wrapped models cost one's memory."""

import copy
from collections.abc import Collection

from torch import Tensor, nn

from pov_prompts._utils.errors import InputError, brief
from pov_prompts.backbones.weights.names import named_weights


def twin_of(
    backbone: nn.Module, *, copied: Collection[str] = (), aliased: Collection[Tensor] = ()
) -> nn.Module:
    """Modules of its own on the same tensors, to be given its own head, LoRA layers or modes.

    Args:
        copied: The names of tensors that it must not share.
        aliased: Parameters whose memory it shares, but not their `requires_grad`.
    """
    shared = {id(t): t for name, t in named_weights(backbone).items() if name not in copied}
    shared |= {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in aliased}
    try:
        return copy.deepcopy(backbone, shared)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"This needs a copy of the {type(backbone).__name__}, which PyTorch cannot make. If it "
            f"is pruned or weight-normed, make that permanent first. {brief(error)}"
        ) from error
