"""Refusing backbones that the wrapper cannot run correctly, such as offloaded ones."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

from torch import nn

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.model.parts import ModelParts

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def check_weights(backbone: nn.Module) -> None:
    """Refuse lazy or offloaded weights, which cannot be hashed and have no device for prompts."""
    name = type(backbone).__name__
    tensors = list(chain(backbone.parameters(), backbone.buffers()))
    if any(map(nn.parameter.is_lazy, tensors)):
        raise InputError(f"This {name} has lazy layers. Run it once before wrapping it.")
    if any(tensor.is_meta for tensor in tensors):
        raise InputError(
            f"Some weights of this {name} are offloaded or not yet loaded (on the meta device), "
            "which view prompts do not support. Load it whole on one device, with no device_map."
        )


def _hooked(backbone: nn.Module) -> dict[nn.Module, list[Any]]:
    """Each module's hooks, and any `forward` set on it. `modules()` is too slow for every call."""
    found, pending = {}, [backbone]
    while pending:
        state = vars(module := pending.pop())
        pending += [child for child in state["_modules"].values() if child is not None]
        hooks = [hook for kind in _HOOKS if state[kind] for hook in [*state[kind].values()]]
        own = state.get("forward")
        if own is not None and getattr(own, "__func__", None) is not type(module).forward:
            hooks.append(own)
        if hooks:
            found[module] = hooks
    return found


def _code_of(hook: Any) -> object:
    return getattr(getattr(hook, "func", hook), "__code__", type(hook))


@contextmanager
def hooks_honoured(model: ModelParts) -> Iterator[None]:
    """Raise if a hook on the backbone did not run during this block.

    The wrapper bypasses the `forward` of the backbone itself and of an MViT's blocks.

    One function that is hooked on many modules, as a profiler's is, need only run on some.
    """
    hooks = _hooked(model.backbone)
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
            "calls that module's parts. Hook or compile one of those, or the wrapped model."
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
