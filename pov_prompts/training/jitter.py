"""Augmenting inputs that are already tensors, for callers with no augmentation of their own."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from pov_prompts.training.feed import Items

REACH = 0.12
"""The most by which to zoom, and to shift as a share of half the picture."""


@dataclass
class Jittered:
    """Each read of an item zooms and shifts its last two axes a little. It never mirrors."""

    clips: Items

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> Tensor:
        clip = self.clips[index]
        zoom, stretch, x, y = (REACH * (2 * torch.rand(4) - 1)).tolist()
        theta = torch.tensor([[[1 + zoom + stretch / 2, 0, x], [0, 1 + zoom - stretch / 2, y]]])
        planes = clip.reshape(1, -1, *clip.shape[-2:]).float()
        grid = F.affine_grid(theta.to(clip.device), list(planes.shape), align_corners=False)
        moved = F.grid_sample(planes, grid, padding_mode="border", align_corners=False)
        return moved.view(clip.shape).to(clip.dtype)
