"""What a backbone expects of its pixels."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError

MAX_FRAMES = 512
MAX_SIDE = 2048
MAX_PIXELS = 2**26


@dataclass(frozen=True)
class Preprocessing:
    """A backbone's clip shape and pixel statistics.

    Attributes:
        num_frames: Frames in a clip.
        size: Height and width.
        mean: Per channel, for pixels scaled to 0-1.
        std: Likewise.
        layout: The order of the backbone's input axes, `"BCTHW"` or `"BTCHW"`.
        crop: False resizes the whole picture. True takes the largest centre crop with the clip's
            aspect ratio. A fraction keeps that much of this crop's height and width: 0.875 is a
            resize to 256 and a crop to 224.
        flip: Whether training clips may be mirrored.
        seconds: The usual length of a training clip, if known.
        rate: The frame rate that the weights were trained on, if it was fixed.
        still: The classes that had training clips in which nothing moves.
    """

    num_frames: int
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    layout: str = "BCTHW"
    crop: bool | float = False
    flip: bool = field(default=False, compare=False)
    seconds: float | None = field(default=None, compare=False)
    rate: float | None = field(default=None, compare=False)
    still: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        for name, kind in (("size", int), ("mean", float), ("std", float), ("still", str)):
            object.__setattr__(self, name, tuple(map(kind, getattr(self, name))))
        frames, (height, width) = self.num_frames, self.size
        fits = 1 <= frames <= MAX_FRAMES and all(1 <= side <= MAX_SIDE for side in self.size)
        if not (isinstance(frames, int) and fits and self.pixels <= MAX_PIXELS):
            raise InputError(
                f"A clip may have 1 to {MAX_FRAMES} frames, sides of 1 to {MAX_SIDE} and "
                f"{MAX_PIXELS:,} pixels in all, but got {frames} frames of {height}x{width}."
            )
        if len(self.mean) != 3 or len(self.std) != 3 or not min(self.std) > 0:
            raise InputError("mean and std need three values each, and std must be positive.")
        if self.layout not in ("BCTHW", "BTCHW"):
            raise InputError(f"The layout must be 'BCTHW' or 'BTCHW', not {self.layout!r}.")
        is_share = isinstance(self.crop, float) and 0.1 <= self.crop <= 1
        if not ((is_share or isinstance(self.crop, bool)) and isinstance(self.flip, bool)):
            raise InputError("crop and flip must each be true or false, or crop from 0.1 to 1.0.")
        if self.seconds is not None and not 0 < self.seconds < math.inf:
            raise InputError(f"A clip must last more than 0 seconds, not {self.seconds}.")
        if self.rate is not None and not 0 < self.rate < math.inf:
            raise InputError(f"The rate must be above 0 frames a second, not {self.rate}.")

    @property
    def pixels(self) -> int:
        """The number of pixels in a clip, over all its frames."""
        return self.num_frames * math.prod(self.size)

    def for_a_new_head(self) -> Preprocessing:
        """A copy without the crop, frame rate and mirroring, which only the old head depends on."""
        return replace(self, crop=False, flip=False, rate=None)

    def __call__(self, clips: Tensor) -> Tensor:
        """Turn uint8 `[B, T, C, H, W]` clips of the right size into the backbone's input."""
        expected = (self.num_frames, len(self.mean), *self.size)
        if clips.dtype != torch.uint8 or clips.shape[1:] != expected:
            raise InputError(
                f"Expected uint8 clips [B, T, C, H, W] = {('B', *expected)}, "
                f"but got {clips.dtype} {tuple(clips.shape)}."
            )
        mean, std = torch.tensor([self.mean, self.std], device=clips.device)[..., None, None]
        pixels = torch.addcmul(-mean / std, clips, 1 / (255 * std))
        return pixels.permute(*("BTCHW".index(axis) for axis in self.layout))
