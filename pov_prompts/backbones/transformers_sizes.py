"""Refitting transformers' video models, in place, to a frame count, height and width."""

from math import prod
from typing import Any

from pov_prompts._utils.errors import InputError
from pov_prompts.backbones.family import (
    MAX_CLIP_TOKENS,
    check_tokens,
    resize_parameter,
    resize_table,
    tubelet_grid,
)


def _grid(shape: tuple[int, ...], projection: Any) -> tuple[int, ...]:
    return tubelet_grid(shape, (1, *projection.kernel_size)[-3:])


def _resize_vjepa2(model: Any, shape: tuple[int, int, int]) -> None:
    encoder = model.base_model.encoder
    grid = _grid(shape, encoder.embeddings.patch_embeddings.proj)
    check_tokens(grid, MAX_CLIP_TOKENS)
    if shape[1] != shape[2]:
        raise InputError(f"V-JEPA 2 takes square frames only, not {shape[1]}x{shape[2]}.")
    model.config.frames_per_clip, model.config.crop_size = shape[:2]
    for layer in encoder.layer:
        layer.attention.grid_depth, layer.attention.grid_size = grid[:2]


def resize(model: Any, shape: tuple[int, int, int]) -> None:
    config = model.config
    if config.model_type == "vjepa2":
        return _resize_vjepa2(model, shape)
    embeddings = model.base_model.embeddings
    stem = embeddings.patch_embeddings
    old = _grid((config.num_frames, *stem.image_size), stem.projection)
    new = _grid(shape, stem.projection)
    check_tokens(new, MAX_CLIP_TOKENS)
    config.num_frames, stem.image_size, stem.num_patches = shape[0], shape[1:], prod(new)
    config.image_size = shape[1] if shape[1] == shape[2] else list(shape[1:])
    if config.model_type == "vivit":
        resize_parameter(embeddings, "position_embeddings", old, new, prefix=1)
        embeddings.image_size = shape[1:]
    elif config.model_type == "timesformer":
        resize_parameter(embeddings, "position_embeddings", old[1:], new[1:], prefix=1)
        resize_parameter(embeddings, "time_embeddings", old[:1], new[:1])
        stem.num_patches = embeddings.num_patches = prod(new[1:])
        config.image_size = shape[2]  # Its layers read this as the width, and infer the height.
    else:
        from transformers.models.videomae.modeling_videomae import get_sinusoid_encoding_table

        # This table is not stored, so it always derives from the size that the model was built at.
        native = (new[0], *vars(embeddings).setdefault("native_grid", old[1:]))
        table = get_sinusoid_encoding_table(prod(native), config.hidden_size)
        embeddings.position_embeddings = resize_table(table, native, new)
        embeddings.num_patches = prod(new)
