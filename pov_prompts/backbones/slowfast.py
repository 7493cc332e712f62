"""PySlowFast's MViTv2-S checkpoints, read into torchvision's model of the same design."""

import pickle
import re
from pathlib import Path

import torch

from pov_prompts._utils.errors import InputError
from pov_prompts.backbones import torchvision_models
from pov_prompts.backbones.family import Built
from pov_prompts.backbones.weights.install import install

_RENAMES = {
    r"^module\.": "",
    r"^cls_token$": "pos_encoding.class_token",
    r"^patch_embed\.proj\.": "conv_proj.",
    r"^head\.projection\.": "head.1.",
    r"\.attn\.proj\.": ".attn.project.0.",
    r"\.attn\.pool_([qkv])\.": r".attn.pool_\1.pool.",
    r"\.attn\.norm_([qkv])\.": r".attn.pool_\1.norm_act.0.",
    r"\.mlp\.fc1\.": ".mlp.0.",
    r"\.mlp\.fc2\.": ".mlp.3.",
    r"^(blocks\.\d+)\.proj\.": r"\1.project.",
}


def read(path: Path) -> Built:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)["model_state"]
    except (
        EOFError,
        IndexError,
        KeyError,
        RuntimeError,
        TypeError,
        pickle.UnpicklingError,
    ) as error:
        raise InputError(
            f"{path} is not a PySlowFast checkpoint of plain tensors with a 'model_state'. "
            "Files that need pickled code are not opened."
        ) from error
    built = torchvision_models.build("mvit_v2_s", pretrained=False)
    tensors = {}
    for name, tensor in state.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor.flatten() if name.endswith("class_token") else tensor
    try:
        install(built.model, tensors, complete=True)
    except InputError as error:
        raise InputError(f"{path} is not an MViTv2-S for 16 frames of 224x224. {error}") from error
    built.preprocessing = torchvision_models.AS_TRAINED
    return built
