"""View prompts make a video transformer work from cameras that it was never trained on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pov_prompts.backbones import load_backbone
    from pov_prompts.errors import InputError
    from pov_prompts.hosts import Host, register_host
    from pov_prompts.loading import load_pretrained, load_view_prompts, merge_adapters
    from pov_prompts.losses import cross_view_loss, information_maximization_loss, view_tuning_loss
    from pov_prompts.masking import MaskPrompts
    from pov_prompts.preprocessing import Preprocessing
    from pov_prompts.prompts import JointPrompt
    from pov_prompts.wrapper import PromptedModel
    from pov_prompts.wrapping import wrap_with_view_prompts

__all__ = [
    "Host",
    "InputError",
    "JointPrompt",
    "MaskPrompts",
    "Preprocessing",
    "PromptedModel",
    "cross_view_loss",
    "information_maximization_loss",
    "load_backbone",
    "load_pretrained",
    "load_view_prompts",
    "merge_adapters",
    "register_host",
    "view_tuning_loss",
    "wrap_with_view_prompts",
]

_MODULES = ("errors", "preprocessing", "losses", "hosts", "wrapping", "backbones", "loading")


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without torch."""
    if name in __all__:
        for module in (import_module(f"{__name__}.{one}") for one in _MODULES):
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
