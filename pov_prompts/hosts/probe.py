"""Right or refused: checking a host's description of a model against the model itself."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.memory import is_out_of_memory
from pov_prompts.hosts.base import Host
from pov_prompts.hosts.layers import Layers

_TOLERANCE = {torch.bfloat16: 1e-1, torch.float16: 2e-2}


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    parts = output.values() if isinstance(output, Mapping) else output
    return [tensor for part in parts for tensor in _tensors(part)]


def _results(host: Host, clip: Tensor, *, own: bool) -> list[Tensor]:
    """The output, and the classifier's input, since a classifier of zeros would hide any error."""
    seen: list[Tensor] = []
    classifier = host.classifier
    hook = classifier and classifier.register_forward_pre_hook(lambda _, args: seen.extend(args))
    try:
        return _tensors(host.reference(clip) if own else host.call(Layers(), clip)) + seen
    finally:
        if hook:
            hook.remove()


def verify(host: Host) -> None:
    """Raise unless one random input gives the same result both ways. The model is in eval mode."""
    weight = next(host.model.parameters())
    clip = torch.randn(1, *host.input_shape, generator=torch.Generator().manual_seed(0)).to(weight)
    # GPUs round float32 convolutions to TF32.
    tolerance = _TOLERANCE.get(weight.dtype, 2e-4 if weight.is_cpu else 5e-3)
    refusal = f"This variant or release of {type(host.model).__name__} cannot take view prompts"
    with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
        try:
            theirs, ours = _results(host, clip, own=True), _results(host, clip, own=False)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                refusal = f"One input of shape {host.input_shape} does not fit in memory"
            raise InputError(f"{refusal}: a trial run failed with {error!r}.") from error
    if [t.shape for t in theirs] != [t.shape for t in ours]:
        raise InputError(f"{refusal}: its own forward gives an output of another shape.")
    for expected, found in zip(theirs, ours, strict=True):
        gap, size = (expected.float() - found.float()).norm(), expected.float().norm()
        if not gap <= tolerance * size:
            raise InputError(
                f"{refusal}: run layer by layer, its output differs from its own forward by "
                f"{gap / size:.2%}."
            )
