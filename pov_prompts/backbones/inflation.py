"""Making video models of timm's image models.

Patches span two frames, every token gets a temporal position encoding, and attention runs over the
whole clip. On a still clip the result starts close to the image model, yet it can learn the order
of frames.
"""

from typing import Any

import torch
from torch import Tensor, nn

from pov_prompts.backbones.family import (
    MAX_CLIP_TOKENS,
    check_tokens,
    resize_parameter,
    tubelet_grid,
)
from pov_prompts.hosts.layers import Layers
from pov_prompts.hosts.pooling.host import grid_after
from pov_prompts.hosts.timm_mvit import TimmVideoMViT

TUBELET = 2


def _conv3d(conv: Any, profile: list[float], stride: int) -> nn.Conv3d:
    """Inflate a 2-D convolution: repeat its kernel along time, scaled by each of `profile`."""
    height, width = zip(conv.kernel_size, conv.stride, conv.padding, strict=True)
    time = (len(profile), stride, (len(profile) - stride) // 2)
    kernel, strides, padding = zip(time, height, width, strict=True)
    inflated = nn.Conv3d(
        conv.in_channels,
        conv.out_channels,
        kernel,
        strides,
        padding,
        groups=conv.groups,
        bias=False,
    )
    inflated.weight.data = torch.stack([share * conv.weight.data for share in profile], 2)
    inflated.bias = conv.bias
    return inflated


class TubeletEmbed(nn.Module):
    """Takes the place of a timm patch embedding: `[B, C, T, H, W] -> [B, N, D]`."""

    def __init__(self, patch_embed: Any, size: tuple[int, int]) -> None:
        super().__init__()
        self.proj = _conv3d(patch_embed.proj, [1 / TUBELET] * TUBELET, TUBELET)
        self.norm = getattr(patch_embed, "norm", nn.Identity())
        self.img_size = (TUBELET, *size)
        # A change in brightness between the two frames reaches each filter as red against blue, so
        # filters that were trained on colour see motion from the start. A still clip is unaffected.
        weight = self.proj.weight.data
        motion = (2 / 3) * (weight[:, :1, 0] - weight[:, -1:, 0])
        weight += torch.stack([motion, -motion], 2)
        # The temporal encoding starts at 0.3 times a channel's response to unit-variance noise.
        response = patch_embed.proj.weight.detach().double().flatten(1).norm(dim=1).mean()
        self.time_gain = nn.Parameter((0.3 * response).float().repeat(self.proj.out_channels))

    @property
    def grid(self) -> tuple[int, ...]:
        return grid_after(self.proj, self.img_size)

    @property
    def grid_size(self) -> tuple[int, ...]:
        return self.grid[1:]

    def forward(self, clips: Tensor) -> Tensor:
        tokens = self.norm(self.proj(clips).movedim(1, -1))
        steps, width = tokens.shape[1], tokens.shape[-1]
        # Cosines of one to four half-waves over the clip, so that any frame count fits them.
        times = (torch.arange(steps, device=tokens.device)[:, None] + 0.5) / steps
        waves = torch.arange(width, device=tokens.device) % 4 + 1
        cosines = torch.cos(torch.pi * times * waves)
        code = self.time_gain * (cosines - cosines.mean(0)).to(self.time_gain.dtype)
        return (tokens + code[:, None, None]).flatten(1, 3)


class RepeatedRope(nn.Module):
    """Eva's rotary table, once for each step in time."""

    def __init__(self, rope: Any) -> None:
        super().__init__()
        self.rope = rope
        self.steps = 1

    def get_embed(self, shape: tuple[int, ...]) -> Tensor:
        return torch.cat([self.rope.get_embed(shape=shape)] * self.steps, -2)


def inflate_vit(model: Any) -> nn.Module:
    """Turn a `VisionTransformer` or an `Eva` into a video model, in place."""
    model.patch_embed = TubeletEmbed(model.patch_embed, model.patch_embed.img_size)
    model.dynamic_img_size = False
    if getattr(model, "rope", None) is not None:
        model.rope = RepeatedRope(model.rope)
    return model


def resize_vit(model: Any, shape: tuple[int, int, int]) -> None:
    stem = model.patch_embed
    grid = tubelet_grid(shape, stem.proj.kernel_size)
    check_tokens(grid, MAX_CLIP_TOKENS)
    prefix = 0 if model.no_embed_class else model.num_prefix_tokens
    resize_parameter(model, "pos_embed", stem.grid, grid, prefix)
    stem.img_size = shape
    if getattr(model, "rope", None) is not None:
        model.rope.steps = grid[0]
        model.rope.rope.update_feat_shape(grid[1:])


class VideoMViT(nn.Module):
    """A timm MViTv2 with 3-D pooling and relative positions in time. It takes `[B, C, T, H, W]`."""

    pos_embed = None

    def __init__(self, image_model: Any, size: tuple[int, int]) -> None:
        super().__init__()
        self.patch_embed = TubeletEmbed(image_model.patch_embed, size)
        for name in ("cls_token", "stages", "norm", "head", "global_pool"):
            setattr(self, name, getattr(image_model, name))
        for block in TimmVideoMViT(self).blocks:
            attn, skip = block.attn, block.shortcut_pool_attn
            for name in ("pool_q", "pool_k", "pool_v"):
                setattr(attn, name, _conv3d(getattr(attn, name), [0, 1, 0], 1))
            attn.rel_pos_t = nn.Parameter(torch.zeros(7, attn.head_dim))
            if skip is not None:
                block.shortcut_pool_attn = nn.MaxPool3d(
                    (1, *skip.kernel_size), (1, *skip.stride), (0, *skip.padding)
                )

    def forward_head(self, tokens: Tensor, pre_logits: bool) -> Tensor:
        return tokens[:, 0] if self.global_pool == "token" else tokens.mean(1)

    def forward(self, clips: Tensor) -> Tensor:
        return TimmVideoMViT(self).call(Layers(), clips)


def resize_mvit(model: VideoMViT, shape: tuple[int, int, int]) -> None:
    tubelet_grid(shape, (TUBELET, 1, 1))
    model.patch_embed.img_size = shape
