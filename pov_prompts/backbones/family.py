"""What each model library's loader returns, and helpers to resize position embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts._utils.errors import InputError
from pov_prompts.backbones.origin import ATTRIBUTE, Base, Origin
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.backbones.weights.names import named_weights
from pov_prompts.backbones.weights.snapshot import Snapshot

KINETICS_STATISTICS = ((0.45,) * 3, (0.225,) * 3)
KINETICS_CROP = 224 / 256
"""Kinetics models are scored on the centre 224 pixels of a picture whose shorter side is 256."""
MAX_CLIP_TOKENS = 2**15
MAX_POOLED_TOKENS = 2**18
"""An MViT's limit is higher, since it pools its keys and so attends over fewer tokens."""


@dataclass
class Built:
    """A video model, as its library made it.

    Attributes:
        preprocessing: Includes the default frame count and size.
        resize: Refits the model, in place, to a frame count, height and width.
        options: With `architecture`, all that it takes to build the model again.
    """

    model: Any
    architecture: str
    preprocessing: Preprocessing
    resize: Callable[[Any, tuple[int, int, int]], None]
    classes: list[str] | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def note_origin(self, base: Base, snapshot: Snapshot | None = None) -> None:
        """Record on the model where it came from, so that an adapter can store only what changes.

        `snapshot` hashes the weights of `base`. By default those are the model's current ones.
        """
        snapshot = snapshot or Snapshot.of(named_weights(self.model))
        setattr(self.model, ATTRIBUTE, Origin(base, self.preprocessing, self.classes, snapshot))
        self.model.requires_grad_(True).eval()


def resize_table(table: Tensor, old: Sequence[int], new: Sequence[int], prefix: int = 0) -> Tensor:
    """Interpolate `[..., prefix + cells, D]` from one grid to another, an axis at a time.

    This works in float64, so that every machine rounds to the same weights and fingerprint.
    """
    front, cells = table.detach()[..., :prefix, :], table.detach()[..., prefix:, :]
    cells = cells.double().reshape(*old, -1)
    for axis, length in enumerate(new):
        if cells.shape[axis] != length:
            lines = cells.movedim(axis, -1)
            resized = F.interpolate(lines.reshape(1, -1, lines.shape[-1]), length, mode="linear")
            cells = resized.view(*lines.shape[:-1], length).movedim(-1, axis)
    cells = cells.reshape(*front.shape[:-2], -1, table.shape[-1]).to(table.dtype)
    return torch.cat([front, cells], -2)


def resize_parameter(
    owner: nn.Module, name: str, old: Sequence[int], new: Sequence[int], prefix: int = 0
) -> None:
    if (table := getattr(owner, name, None)) is not None:
        setattr(owner, name, nn.Parameter(resize_table(table, old, new, prefix)))


def check_tokens(grid: Sequence[int], most: int) -> None:
    """Refuse too many tokens: attention's cost is quadratic, and configs are untrusted."""
    if prod(grid) > most:
        raise InputError(
            f"A clip of this size makes {prod(grid):,} tokens, and the limit for this backbone is "
            f"{most:,}. Use fewer or smaller frames."
        )


def tubelet_grid(shape: Sequence[int], tubelet: Sequence[int]) -> tuple[int, ...]:
    """The grid of tokens for clips of `shape`, which must be a whole number of patches."""
    if any(n % step for n, step in zip(shape, tubelet, strict=True)):
        raise InputError(
            f"This backbone needs frames, height and width in multiples of {tuple(tubelet)}, "
            f"but got {tuple(shape)}."
        )
    return tuple(n // step for n, step in zip(shape, tubelet, strict=True))
