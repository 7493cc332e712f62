"""Names for a backbone's tensors that stay the same under peft, compilation and new releases."""

import re
from collections.abc import Callable

from torch import Tensor, nn

from pov_prompts._utils.errors import InputError
from pov_prompts.hosts.registry import without_peft

_WRAPPERS = re.compile(r"\b(base_layer|_orig_mod|modules_to_save\.[^.]+)\.|(?<=lora_[AB]\.)[^.]+\.")

_PROJECTIONS = {
    r"\.attention\.attention\.([qkv])(?:uery|ey|alue)\b": r".attention.\1_proj",
    r"\.attention\.output\.dense\b": ".attention.o_proj",
}
_VIT = _PROJECTIONS | {
    r"^encoder\.layer\.": "layers.",
    r"\.intermediate\.dense\b": ".mlp.fc1",
    r"\.output\.dense\b": ".mlp.fc2",
}
_RENAMES_IN_TRANSFORMERS_5 = {
    "ViTModel": _VIT,
    "VivitModel": _VIT,
    "VideoMAEModel": {r"\.q_bias$": ".query.bias", r"\.v_bias$": ".value.bias"},
    "Dinov2Model": _PROJECTIONS,
    "Dinov2WithRegistersModel": _PROJECTIONS,
    "DINOv3ViTModel": {r"^layer\.": "model.layer."},
    "CLIPVisionModel": {r"^vision_model\.": ""},
    "SiglipVisionModel": {r"^vision_model\.": ""},
}


def renamer(model: nn.Module) -> Callable[[str], str]:
    """A function from a path in `model` to its name under transformers 5.

    Adapters store those names, so that they load under both releases 4 and 5.
    """
    parts = [
        (f"{path}." if path else "", renames)
        for path, module in without_peft(model).named_modules()
        for ancestor in type(module).__mro__
        if (renames := _RENAMES_IN_TRANSFORMERS_5.get(ancestor.__name__))
        and ancestor.__module__.startswith("transformers.")
    ]

    def rename(path: str) -> str:
        for prefix, renames in parts:
            if path.startswith(prefix):
                rest = path.removeprefix(prefix)
                for pattern, replacement in renames.items():
                    rest = re.sub(pattern, replacement, rest)
                return prefix + rest
        return path

    return rename


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    rename = renamer(model)
    return {rename(path): module for path, module in without_peft(model).named_modules()}


def is_lora(name: str) -> bool:
    return ".lora_" in f".{name}"


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and stored buffers, each once, under the names that the bare host gives."""
    weights: dict[str, Tensor] = {}
    seen, rename = set(), renamer(model)
    for path, tensor in without_peft(model).state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or id(tensor) in seen or "original_module." in path:
            continue
        seen.add(id(tensor))
        name = _WRAPPERS.sub("", rename(path))
        if weights.setdefault(name, tensor) is not tensor:
            raise InputError(
                f"Several peft adapters hold {name}. Keep one, or save them with peft itself."
            )
    return weights
