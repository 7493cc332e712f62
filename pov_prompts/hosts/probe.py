"""The check at wrapping: a host must reproduce its model's own forward pass, or is refused."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.memory import is_out_of_memory
from pov_prompts.hosts.base import Host
from pov_prompts.hosts.layers import Blocks, Layers

_TOLERANCE = {torch.bfloat16: 1e-1, torch.float16: 2e-2}
_FAILURES = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    parts = output.values() if isinstance(output, Mapping) else output
    return [tensor for part in parts for tensor in _tensors(part)]


def _gap(expected: Tensor, found: Tensor) -> float:
    gap, size = (expected.float() - found.float()).norm(), expected.float().norm()
    return 0.0 if gap == 0 else float(gap / size)


@dataclass
class _BothOrders(Layers):
    """Runs each layer again with its two prompts swapped, and notes how much that changes."""

    gaps: list[tuple[int, float]] = field(default_factory=list)

    def _run_block(
        self, host: Blocks, index: int, tokens: Tensor, context: Any, num_prompts: int
    ) -> Any:
        def swapped(x: Tensor) -> Tensor:
            return torch.cat([x[:, :2].flip(1), x[:, 2:]], 1)

        if not num_prompts:
            return super()._run_block(host, index, tokens, context, 0)
        other = swapped(super()._run_block(host, index, swapped(tokens), context, 2)[0])
        tokens, context = super()._run_block(host, index, tokens, context, 2)
        # Compared separately, or the many patches would hide an error in the two prompts.
        for part in (slice(2), slice(2, None)):
            self.gaps.append((index, _gap(tokens[:, part], other[:, part])))
        return tokens, context


def _results(host: Host, run: Callable[[], Any]) -> list[Tensor]:
    """The output, and the classifier's input, since a classifier of zeros would hide any error."""
    seen: list[Tensor] = []
    with ExitStack() as hooks:
        if (classifier := host.classifier) is not None:
            hook = classifier.register_forward_pre_hook(lambda _, args: seen.extend(args))
            hooks.enter_context(hook)
        return _tensors(run()) + seen


def verify(host: Host, prompted: Collection[int] | None = None) -> None:
    """Raise unless the host reproduces its model, in eval mode, on a random input.

    Without prompts, the output must be the model's own. With two at each of the `prompted` layers
    (by default the stages' first), it must keep its shape, and their order must not matter.
    """
    weight, generator = next(host.model.parameters()), torch.Generator().manual_seed(0)
    clip = torch.randn(1, *host.trial_shape, generator=generator, device="cpu").to(weight)
    # GPUs round float32 convolutions to TF32.
    tolerance = _TOLERANCE.get(weight.dtype, 2e-4 if weight.is_cpu else 5e-3)
    refusal = f"This variant or release of {type(host.model).__name__} cannot take view prompts"

    def refuse(cause: str) -> InputError:
        return InputError(
            f"{refusal}: {cause}. Wrap it with num_tokens=0 to adapt it without prompts."
        )

    def trial(run: Callable[[], Any], manner: str = "") -> list[Tensor]:
        try:
            with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
                return _results(host, run)
        except InputError as error:
            raise refuse(str(error).removesuffix(".")) from error
        except _FAILURES as error:
            if is_out_of_memory(error):
                raise InputError(
                    f"One input of shape {host.trial_shape} does not fit in memory: {error!r}."
                ) from error
            raise refuse(f"a trial run{manner} failed with {error!r}") from error

    theirs, ours = trial(lambda: host.reference(clip)), trial(lambda: host.call(Layers(), clip))
    shapes = [tensor.shape for tensor in theirs]
    if shapes != [tensor.shape for tensor in ours]:
        raise refuse("its own forward gives an output of another shape")
    for gap in map(_gap, theirs, ours, strict=False):
        if not gap <= tolerance:
            raise refuse(
                f"run layer by layer, its output differs from its own forward by {gap:.2%}"
            )

    # The prompts are small, so that the residual connection does not hide what each layer adds to
    # them, which is where errors show.
    prompts = {
        index: 0.01
        * torch.randn(1, 2, host.width(index), generator=generator, device="cpu").to(weight)
        for index in (host.stage_starts() if prompted is None else prompted)
    }
    if not prompts:
        return
    layers = _BothOrders(prompts)
    if shapes != [t.shape for t in trial(lambda: host.call(layers, clip), " with prompts")]:
        raise refuse("prompts change the shape of its output")
    for index, gap in layers.gaps:
        if not gap <= tolerance:
            raise refuse(
                f"swapping two prompts changes layer {index}'s output by {gap:.2%}, so that layer "
                "takes them for patches. The host's run_block must give prompts no position"
            )
