"""timm's ViT, Eva and MViTv2 image models, and transformers' DINOv2 weights, as video models."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError
from pov_prompts.backbones import inflation
from pov_prompts.backbones.family import Built, resize_parameter
from pov_prompts.backbones.framewise import framewise
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.backbones.weights.install import copy_tensors
from pov_prompts.backbones.weights.names import named_weights
from pov_prompts.hosts import host_type_of
from pov_prompts.hosts.timm_mvit import TimmMViT

DEFAULT_FRAMES = 8
LARGEST_DEFAULT_SIDE = 224

_DINOV2_SIZES = {384: "small", 768: "base", 1024: "large"}
_DINOV2_RENAMES = {
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.": "",
    r"^layernorm": "norm",
    r"^encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention\.query": "attn.qkv",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


def is_model(name: str) -> bool:
    import timm

    return timm.is_model(name)


def _resize_vit(model: Any, size: tuple[int, int]) -> None:
    old = model.patch_embed.grid_size
    model.patch_embed.set_input_size(size)
    prefix = 0 if model.no_embed_class else model.num_prefix_tokens
    resize_parameter(model, "pos_embed", old, model.patch_embed.grid_size, prefix)
    if getattr(model, "rope", None) is not None and not model.dynamic_img_size:
        model.rope.update_feat_shape(model.patch_embed.grid_size)


def _as_video(model: Any, name: str, by_frame: bool) -> Built:
    settings = model.pretrained_cfg
    size = tuple(settings["input_size"][1:])
    tagged = ".".join(filter(None, (name.partition(".")[0], settings.get("tag"))))
    if by_frame and host_type_of(model) is not TimmMViT:
        statistics, patch = (settings["mean"], settings["std"]), model.patch_embed.patch_size[0]
        return framewise(model, f"timm/{tagged}", statistics, patch, _resize_vit)
    video: nn.Module
    resize: Callable[..., None]
    if host_type_of(model) is TimmMViT:
        video, resize = inflation.VideoMViT(model, size), inflation.resize_mvit
    else:
        video, resize = inflation.inflate_vit(model), inflation.resize_vit
    side = min(*size, LARGEST_DEFAULT_SIDE)
    preprocessing = Preprocessing(DEFAULT_FRAMES, (side, side), settings["mean"], settings["std"])
    return Built(video, f"timm/{tagged}", preprocessing, resize)


def build(name: str, pretrained: bool, by_frame: bool = False) -> Built:
    import timm

    if not re.fullmatch(r"[\w.-]+", name) or not is_model(name):
        raise InputError(f"timm has no model {name!r}.")
    # Refuse an unsupported architecture before downloading it, by building it on the meta device.
    # Some timm releases cannot do that.
    with suppress(RuntimeError), torch.device("meta"):
        host_type_of(timm.create_model(name))
    try:
        return _as_video(timm.create_model(name, pretrained=pretrained), name, by_frame)
    except RuntimeError as error:  # An unknown tag, or a model with no weights.
        raise InputError(f"timm could not build {name!r}: {error}") from error


def is_stock_dinov2(config: Mapping[str, Any]) -> bool:
    """Whether a transformers config is of the small, base or large DINOv2, with no classifier."""
    keys = ("model_type", "patch_size", "image_size", "hidden_size", "num_hidden_layers")
    stock = [("dinov2", 14, 518, width, 24 if width == 1024 else 12) for width in _DINOV2_SIZES]
    bare = config.get("architectures", ["Dinov2Model"]) == ["Dinov2Model"]
    return bare and tuple(map(config.get, keys)) in stock


def from_dinov2(config: Mapping[str, Any], state: Mapping[str, Tensor], by_frame: bool) -> Built:
    import timm

    name = f"vit_{_DINOV2_SIZES[config['hidden_size']]}_patch14_dinov2"
    tensors = {}
    for key, tensor in state.items():
        if re.search(r"mask_token|\.key\.|\.value\.", key):
            continue
        if ".query." in key:
            tensor = torch.cat([state[key.replace("query", r)] for r in ("query", "key", "value")])
        for pattern, replacement in _DINOV2_RENAMES.items():
            key = re.sub(pattern, replacement, key)
        tensors[key] = tensor
    model = timm.create_model(name)
    copy_tensors(named_weights(model), tensors, complete=True)
    return _as_video(model, name, by_frame)
