"""Augmenting inputs that are already tensors, for callers with no augmentation of their own."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from pov_prompts.training.feed import Items

REACH = 0.12
"""How far the zoom varies, and the shift as a share of half the picture. Turns reach 14 degrees."""


@dataclass
class Jittered:
    """Each read of an item zooms, turns and shifts its last two axes a little. It never mirrors.

    Attributes:
        recolour: Also shuffle the colour channels, if only one of the other axes has a length of 3.
    """

    clips: Items
    recolour: bool = False

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> Tensor:
        clip = self.clips[index]
        if self.recolour and clip.shape[:-2].count(3) == 1:
            order = torch.randperm(3, device="cpu").to(clip.device)
            clip = clip.index_select(clip.shape.index(3), order)
        zoom, turn, x, y = (REACH * (2 * torch.rand(4, device="cpu") - 1)).tolist()
        cos, sin = ((1 - REACH + zoom) * part(2 * turn) for part in (math.cos, math.sin))
        theta = torch.tensor([[[cos, -sin, x], [sin, cos, y]]], device=clip.device)
        planes = clip.reshape(1, -1, *clip.shape[-2:]).float()
        grid = F.affine_grid(theta, list(planes.shape), align_corners=False)
        moved = F.grid_sample(planes, grid, padding_mode="border", align_corners=False)
        return moved.view(clip.shape).to(clip.dtype)
