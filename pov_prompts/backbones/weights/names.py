"""Names for a backbone's tensors that stay the same under peft and compilation."""

import re

from torch import Tensor, nn

from pov_prompts._utils.errors import InputError
from pov_prompts.hosts.registry import without_peft

_WRAPPERS = re.compile(r"\b(base_layer|_orig_mod|modules_to_save\.[^.]+)\.|(?<=lora_[AB]\.)[^.]+\.")


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    return dict(without_peft(model).named_modules())


def is_lora(name: str) -> bool:
    return ".lora_" in f".{name}"


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and stored buffers, each once, under the names that the bare host gives."""
    weights: dict[str, Tensor] = {}
    seen = set()
    for path, tensor in without_peft(model).state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or id(tensor) in seen or "original_module." in path:
            continue
        seen.add(id(tensor))
        name = _WRAPPERS.sub("", path)
        if weights.setdefault(name, tensor) is not tensor:
            raise InputError(
                f"Several peft adapters hold {name}. Keep one, or save them with peft itself."
            )
    return weights
