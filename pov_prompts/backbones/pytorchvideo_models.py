"""pytorchvideo's Kinetics MViTs."""

from dataclasses import replace
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.backbones.family import KINETICS_CROP, KINETICS_STATISTICS, Built, resize_parameter
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.backbones.weights.install import copy_tensors
from pov_prompts.backbones.weights.names import named_weights
from pov_prompts.hosts.pooling.host import grid_after

SAMPLING = {"mvit_base_16x4": (16, 30 / 4), "mvit_base_32x3": (32, 30 / 3)}
"""The frames in a clip, and their rate."""


def _resize(model: Any, shape: tuple[int, int, int]) -> None:
    encoding = model.cls_positional_encoding
    old, new = encoding._patch_embed_shape, grid_after(model.patch_embed.patch_model, shape)
    resize_parameter(encoding, "pos_embed_temporal", old[:1], new[:1])
    resize_parameter(encoding, "pos_embed_spatial", old[1:], new[1:])
    encoding._patch_embed_shape = list(new)
    encoding.num_temporal_patch, encoding.num_spatial_patch = new[0], new[1] * new[2]


def import_pytorchvideo() -> ModuleType:
    """Import and return `pytorchvideo.models`, on any release of PyTorch.

    On import, its dependency fvcore compiles two losses with `torch.jit.script`, which PyTorch
    has removed. They are left as plain functions.
    """
    with patch.object(torch.jit, "script", lambda function: function, create=True):
        import pytorchvideo.models.hub

    return pytorchvideo.models


def build(name: str, pretrained: bool) -> Built:
    hub = import_pytorchvideo().hub.vision_transformers
    if name not in SAMPLING:
        raise InputError(f"Unknown pytorchvideo model {name!r}. Choose from {listed(SAMPLING)}.")
    model, (frames, rate) = getattr(hub, name)(), SAMPLING[name]
    preprocessing = Preprocessing(frames, (224, 224), *KINETICS_STATISTICS)
    if pretrained:  # The library's own loader would run the file's pickled code.
        url = hub.checkpoint_paths[name]
        saved = torch.hub.load_state_dict_from_url(url, map_location="cpu", weights_only=True)
        copy_tensors(named_weights(model), saved["model_state"], complete=True)
        preprocessing = replace(preprocessing, crop=KINETICS_CROP, rate=rate)
    return Built(model, f"pytorchvideo/{name}", preprocessing, _resize)
