"""Telling a clip in which nothing moves."""

import torch
from torch import Tensor
from torch.nn import functional as F

_THUMBNAIL = 32  # At this size, most of a sensor's noise has averaged out.
_NOISE = (3, 20)  # The least and the most change that counts as noise, of 255 levels.
_FAINTEST = 0.25
_BLACK = 8  # The mean level, of 255, under which a picture counts as black.


def is_still(clip: Tensor) -> bool:
    """Whether every frame of a uint8 `[T, 3, H, W]` clip equals the first, apart from noise.

    A single frame cannot show motion, and so is never called still.
    """
    thumbnails = F.adaptive_avg_pool2d(clip.float(), _THUMBNAIL).flatten(1)
    change = (thumbnails[1:] - thumbnails[0]).abs()
    # Estimate noise and flicker from the median change. It is capped, since a moving camera changes
    # every pixel.
    noise = (5 * change.median(1, keepdim=True).values).clamp(*_NOISE)
    motion = (change - noise).relu().square().mean(1).sqrt()
    return len(clip) > 1 and bool(torch.all(motion <= _FAINTEST))


def shows_nothing(clip: Tensor, may_be_still: bool) -> bool:
    """Whether a clip is still. If its class `may_be_still`, it must also be black."""
    return (not may_be_still or bool(clip.float().mean() <= _BLACK)) and is_still(clip)
