"""Masking prompts: patches added to the pixels where the hands and the handled object are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.method.precision import FullPrecision

ROLES = ("left hand", "right hand", "object")
KINDS = ("hard", "soft")
MAX_SIZE = 1024


class MaskPrompts(FullPrecision):
    """A square patch for each role, added to normalised frames at the centre of its box.

    Args:
        size: The patch's side, in pixels of the model's input.
        kind: `"hard"` patches are drawn once from N(0, 1) and stay fixed. `"soft"` ones start the
            same way and are trained.
    """

    def __init__(self, size: int = 20, kind: str = "hard", channels: int = 3) -> None:
        super().__init__()
        if kind not in KINDS:
            raise InputError(f"Unknown kind of mask {kind!r}. Choose from {listed(KINDS)}.")
        if not 1 <= size <= MAX_SIZE:
            raise InputError(f"A mask's size must be 1 to {MAX_SIZE} pixels, not {size}.")
        self.size, self.kind = size, kind
        patches = torch.randn(len(ROLES), channels, size, size)
        self.patches: Tensor
        if kind == "soft":
            self.patches = nn.Parameter(patches)
        else:
            self.register_buffer("patches", patches)

    def forward(self, frames: Tensor, boxes: Tensor) -> Tensor:
        """Add the patches to `frames: [..., C, H, W]`.

        `boxes: [..., 3, 4]` holds x1, y1, x2, y2 in pixels for the left hand, the right hand and
        the object. A box of NaNs, or with no extent at all, marks an absent role.
        """
        expected = (*frames.shape[:-3], len(ROLES), 4)
        if boxes.shape != expected:
            raise InputError(f"Expected boxes of shape {expected}, but got {tuple(boxes.shape)}.")
        height, width = frames.shape[-2:]
        low, high = boxes.to(frames.device, torch.float32).split(2, -1)
        present = (high > low).any(-1) & (high + low).isfinite().all(-1)
        corner = ((low + high - self.size) / 2 + 0.5).floor().nan_to_num(0, 0, 0).long()
        steps = torch.arange(self.size, device=frames.device)
        x = corner[..., 0, None, None] + steps
        y = corner[..., 1, None, None] + steps[:, None]
        shown = present[..., None, None] & (x >= 0) & (x < width) & (y >= 0) & (y < height)
        # Both [..., 1, roles * size * size]; pixels that are not shown add zero to pixel 0.
        shown, pixel = shown.flatten(-3)[..., None, :], (y * width + x).flatten(-3)[..., None, :]
        values = self.patches.transpose(0, 1).flatten(1).to(frames.dtype) * shown
        masked = frames.flatten(-2).scatter_add(-1, (pixel * shown).expand_as(values), values)
        return masked.view(frames.shape)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Convert the patches flattened, since `channels_last_3d` refuses four axes."""
        return super()._apply(lambda tensor: fn(tensor.flatten()).view(tensor.shape), recurse)

    def extra_repr(self) -> str:
        return f"size={self.size}, kind={self.kind!r}"
