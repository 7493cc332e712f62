"""What a backbone expects of its pixels."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Preprocessing:
    """A backbone's clip shape and pixel statistics.

    Attributes:
        num_frames: Frames in a clip.
        size: Height and width.
        mean: Per channel, for pixels scaled to 0-1.
        std: Likewise.
        layout: The order of the backbone's input axes, `"BCTHW"` or `"BTCHW"`.
    """

    num_frames: int
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    layout: str = "BCTHW"

    def __call__(self, clips: Tensor) -> Tensor:
        """Turn uint8 `[B, T, C, H, W]` clips of the right size into the backbone's input."""
        expected = (self.num_frames, len(self.mean), *self.size)
        if clips.dtype != torch.uint8 or clips.shape[1:] != expected:
            raise ValueError(
                f"Expected uint8 clips [B, T, C, H, W] = {('B', *expected)}, "
                f"but got {clips.dtype} {tuple(clips.shape)}."
            )
        mean, std = torch.tensor([self.mean, self.std], device=clips.device)[..., None, None]
        pixels = torch.addcmul(-mean / std, clips, 1 / (255 * std))
        return pixels.permute(*("BTCHW".index(axis) for axis in self.layout))
