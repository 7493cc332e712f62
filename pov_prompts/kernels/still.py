"""Reusing the token of a patch that has not changed. It changes results, and only runs when asked.

A layer then runs on the changed tokens alone, packed into one row. Only attention relates tokens
to each other, so only it is given whole frames. Axes: `B` clips, `T` frames, `N` tokens a frame.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pov_prompts._utils.errors import InputError

CHANGE = 0.05
"""A patch is encoded again once its normalised pixels differ by this much, on average."""

UNSUPPORTED = (
    "--skip-still needs a plain ViT that runs frame by frame, such as the default DINOv2, with no "
    "rotary positions and with PyTorch's fused attention. Leave it out for this model."
)

skip_still = ContextVar("skip_still", default=False)
"""Inside `with skip_still.set(True)`, a frame-by-frame model runs this way."""


def changed_patches(clips: Tensor, count: int) -> Tensor:
    """`[B, T, count]`: which of each frame's square patches to encode, in `[B, C, T, H, W]` clips.

    A patch is compared with its last encoded version, so that a slow drift is not missed.
    """
    side = round((clips.shape[3:].numel() / count) ** 0.5)
    frames = F.pixel_unshuffle(clips.transpose(1, 2), side).flatten(3).unbind(1)
    last, changed = frames[0], [torch.ones_like(frames[0][:, 0], dtype=torch.bool)]
    for frame in frames[1:]:
        changed.append((frame - last).abs().mean(1) > CHANGE)
        last = torch.where(changed[-1][:, None], frame, last)
    return torch.stack(changed, 1)


class ChangedTokens(TorchFunctionMode):
    """Runs one layer on `tokens: [B * T, N, D]`, whose last ones are the patches of `changed`."""

    def __init__(self, changed: Tensor, tokens: Tensor) -> None:
        super().__init__()
        changed = F.pad(changed, (tokens.shape[1] - changed.shape[2], 0), value=True)
        self._tokens, self._kept, self._calls = tokens, changed.flatten().nonzero()[:, 0], 0
        places = (changed.flatten().cumsum(0) - 1).view_as(changed)
        self._sources = (places * changed).cummax(1).values.flatten()

    def _whole(self, packed: Tensor) -> Tensor:
        return packed.index_select(0, self._sources).unflatten(0, self._tokens.shape[:2])

    def _packed(self, whole: Tensor) -> Tensor:
        return whole.flatten(0, 1).index_select(0, self._kept)[None]

    def run(self, layer: Callable[[Tensor], Tensor]) -> Tensor:
        packed = self._packed(self._tokens)
        with self:
            packed = layer(packed)
        if not self._calls:  # Its attention has then mixed the tokens of all the frames.
            raise InputError(UNSUPPORTED)
        return self._whole(packed[0])

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        self._calls += 1
        frames = (self._whole(part[0].transpose(0, 1)).transpose(1, 2) for part in args[:3])
        return self._packed(func(*frames, *args[3:], **kwargs or {}).transpose(1, 2)).transpose(
            1, 2
        )
