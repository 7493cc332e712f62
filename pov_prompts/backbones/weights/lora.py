"""Adding, describing and merging peft's LoRA layers. peft is imported only to add them."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.extras import naming_extras
from pov_prompts.backbones.weights.names import named_layers
from pov_prompts.hosts.base import replace_module
from pov_prompts.hosts.registry import without_peft

# V-JEPA 2's predictor is skipped: it never runs, and DDP fails on unused trainable weights.
_ATTENTION_INPUT = re.compile(r"(?!(vjepa2\.)?predictor\.).*\.(qkv|q|v|query|value|q_proj|v_proj)")


def lora_layers(backbone: nn.Module) -> dict[str, Any]:
    modules = without_peft(backbone).named_modules()
    return {name: module for name, module in modules if hasattr(module, "base_layer")}


def lora_scales(backbone: nn.Module) -> dict[str, float]:
    """Each LoRA layer's scale, which with its two matrices fully describes the layer."""
    scales = {}
    for name, layer in lora_layers(backbone).items():
        plain = isinstance(layer.base_layer, nn.Linear) and len(getattr(layer, "lora_A", ())) == 1
        if not plain or layer.lora_variant or any(layer.lora_bias.values()) or layer.merged:
            raise InputError(
                f"{name} is not one plain, unmerged LoRA on a linear layer, so an adapter cannot "
                "hold it. Call merge_lora() first, or save with peft."
            )
        scales[name] = float(*layer.scaling.values())
    return scales


@naming_extras()
def inject_lora(backbone: nn.Module, ranks: Mapping[str, int], scales: Mapping[str, float]) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(
        target_modules="|".join(map(re.escape, ranks)),
        rank_pattern={f"^{re.escape(name)}": rank for name, rank in ranks.items()},
        alpha_pattern={f"^{re.escape(name)}": scales[name] * rank for name, rank in ranks.items()},
    )
    flags = [(parameter, parameter.requires_grad) for parameter in backbone.parameters()]
    inject_adapter_in_model(config, without_peft(backbone))
    for parameter, flag in flags:  # peft freezes everything else, a trained head included.
        parameter.requires_grad_(flag)


def add_lora(backbone: nn.Module, rank: int) -> None:
    """Put LoRA, with alpha twice the rank, on the attention's query and value projections."""
    layers = named_layers(backbone).items()
    names = [n for n, m in layers if isinstance(m, nn.Linear) and _ATTENTION_INPUT.fullmatch(n)]
    if not names:
        raise InputError(
            f"This {type(without_peft(backbone)).__name__} has no query or value projection that "
            "is free for LoRA. Name its layers to peft, and wrap the result."
        )
    inject_lora(backbone, dict.fromkeys(names, rank), dict.fromkeys(names, 2.0))


def merge_lora(backbone: nn.Module) -> None:
    model = without_peft(backbone)
    for name, layer in lora_layers(model).items():
        base = layer.get_base_layer()
        for key, parameter in list(base.named_parameters()):  # Another model may share them.
            setattr(base, key, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
        if not layer.merged:
            layer.merge()
        replace_module(model, name, base)
    vars(model).pop("peft_config", None)
