"""Refusing what has been done to a backbone that the wrapper could not honour."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

from torch import nn

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.model.parts import ModelParts


def check_weights(backbone: nn.Module) -> None:
    """Every weight must be at hand, to be fingerprinted and to have prompts put beside it."""
    name = type(backbone).__name__
    tensors = list(chain(backbone.parameters(), backbone.buffers()))
    if any(map(nn.parameter.is_lazy, tensors)):
        raise InputError(f"This {name} has lazy layers. Run it once before wrapping it.")
    if any(tensor.is_meta for tensor in tensors):
        raise InputError(
            f"Some weights of this {name} are offloaded or not yet loaded (on the meta device), "
            "which view prompts do not support. Load it whole on one device, with no device_map."
        )


def _hooks_of(module: nn.Module) -> list[Any]:
    """Its hooks, and any `forward` that has been set on it in place of its class's."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    hooks += [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]
    own = vars(module).get("forward")
    is_patched = own is not None and getattr(own, "__func__", None) is not type(module).forward
    return [*hooks, own] if is_patched else hooks


def _code_of(hook: Any) -> object:
    return getattr(getattr(hook, "func", hook), "__code__", type(hook))


@contextmanager
def hooks_honoured(model: ModelParts) -> Iterator[None]:
    """Raise if a hook never runs, as on the host itself or on an MViT's blocks.

    One function that is hooked on many modules, as a profiler's is, need only run on some.
    """
    hooks = {module: own for module in model.backbone.modules() if (own := _hooks_of(module))}
    if hooks:
        check_weights(model)  # Offloading works by hooks.
    if not hooks or model.is_opaque:
        yield
        return
    called: set[nn.Module] = set()
    with ExitStack() as stack:
        for module in hooks:
            stack.enter_context(module.register_forward_pre_hook(partial(_note, called)))
        yield
    ran = {_code_of(hook) for module in called for hook in hooks[module]} | {_note.__code__}
    skipped = [
        name or "backbone"
        for name, module in model.backbone.named_modules()
        if not ran.issuperset(map(_code_of, hooks.get(module, ())))
    ]
    if skipped:
        raise InputError(
            f"The hook or new forward on {listed(skipped)} would never run, since the wrapper "
            "calls that module's parts. Put it on one of those, or on the wrapped model."
        )


def _note(called: set[nn.Module], module: nn.Module, _: Any) -> None:
    called.add(module)


def check_backbone(backbone: nn.Module) -> None:
    if not isinstance(backbone, nn.Module):
        raise InputError(f"The backbone must be an nn.Module, not a {type(backbone).__name__}.")
    if any(isinstance(module, ModelParts) for module in backbone.modules()):
        raise InputError("This model already has view prompts. Pass model.unwrap() instead.")
    parallel = nn.DataParallel | nn.parallel.DistributedDataParallel
    if isinstance(backbone, parallel) or hasattr(backbone, "_orig_mod"):
        raise InputError("Wrap the bare model first, and give the result to torch.compile or DDP.")
    check_weights(backbone)
