"""Cropping and augmenting a clip together with its boxes."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample
from torchvision.transforms.v2 import functional

from pov_prompts._utils.errors import InputError
from pov_prompts.data.video.timing import Size


@dataclass(frozen=True)
class Augmentation:
    """Random changes to training clips. One draw serves all the frames of a clip.

    Attributes:
        flip: Mirror half of the clips. Turn it off if an action depends on left and right.
        min_scale: The least share that a crop keeps of the largest possible crop's area.
        rotation: The most degrees by which to turn the picture, either way.
        foreshortening: The largest share by which to squash its height, as a higher camera would.
        warp_share: The share of clips that are turned and squashed.
    """

    flip: bool = True
    min_scale: float = 0.6
    rotation: float = 0.0
    foreshortening: float = 0.0
    warp_share: float = 1.0

    def __post_init__(self) -> None:
        ranges = {
            "min_scale": (0.01, 1),
            "rotation": (0, 180),
            "foreshortening": (0, 0.9),
            "warp_share": (0, 1),
        }
        for name, (low, high) in ranges.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise InputError(f"{name} is {value}, but must be from {low} to {high}.")

    def draw(self) -> "Transform":
        """Draw one clip's changes from torch's global generator."""
        area, x, y, flip, turn, squash, warp = torch.rand(7).tolist()
        warped = warp < self.warp_share
        return Transform(
            area=1 - (1 - self.min_scale) * area,
            position=(x, y),
            flip=self.flip and flip < 0.5,
            angle=warped * self.rotation * (2 * turn - 1),
            squash=1 - warped * self.foreshortening * squash,
        )


@dataclass(frozen=True)
class Transform:
    """Crop, resize, flip, squash and turn, in that order. The default is a centre crop.

    Attributes:
        area: The crop's share of the largest crop that has the output's shape.
        position: Where the crop lies, from (0, 0) at the top left to (1, 1).
    """

    area: float = 1.0
    position: tuple[float, float] = (0.5, 0.5)
    flip: bool = False
    angle: float = 0.0
    squash: float = 1.0

    def clip(self, frames: np.ndarray, size: Size) -> Tensor:
        """Turn uint8 `[T, h, w, 3]` frames into a new uint8 `[T, 3, H, W]` clip."""
        pixels = torch.from_numpy(frames).permute(0, 3, 1, 2)
        pixels = functional.resized_crop(pixels, *self._crop(frames.shape[1:3], size), list(size))
        clip = pixels.clone(memory_format=torch.contiguous_format)
        if self.flip:
            clip = functional.horizontal_flip(clip)
        if self.angle or self.squash != 1:
            clip = self._warped(clip.float(), size)
        return clip.round_().clamp_(0, 255).byte() if clip.is_floating_point() else clip

    def boxes(self, corners: np.ndarray, source: Size, size: Size) -> Tensor:
        """Move `[T, 3, 4]` boxes from shares of the `source` frames to pixels of the clip.

        Boxes are not cut at the border, which would move their centres. One whose centre has left
        the picture becomes NaN.
        """
        top, left, height, width = self._crop(source, size)
        output = np.array(size[::-1])
        points = (corners.reshape(-1, 3, 2, 2) * source[::-1] - (left, top)) / (width, height)
        centres, halves = (points.mean(2) - 0.5) * output, np.ptp(points, axis=2) / 2 * output
        inside = (np.abs(centres) <= output / 2).all(-1)
        matrix = self._warp() * (-1 if self.flip else 1, 1)
        centres, halves = centres @ matrix.T, halves @ np.abs(matrix).T
        inside &= (np.abs(centres) <= output / 2).all(-1)
        moved = np.concatenate([centres - halves, centres + halves], -1) + np.tile(output / 2, 2)
        moved[~inside] = np.nan
        return torch.from_numpy(moved[:, [1, 0, 2]] if self.flip else moved).float().contiguous()

    def _crop(self, source: tuple[int, ...], size: Size) -> tuple[int, int, int, int]:
        """Top, left, height and width."""
        scale = min(source[0] / size[0], source[1] / size[1]) * math.sqrt(self.area)
        height, width = (max(1, round(side * scale)) for side in size)
        x, y = self.position
        return round((source[0] - height) * y), round((source[1] - width) * x), height, width

    def _warp(self) -> np.ndarray:
        """The matrix that squashes and turns pixel offsets (x, y) from the clip's centre."""
        cos, sin = math.cos(math.radians(self.angle)), math.sin(math.radians(self.angle))
        return np.array([[cos, -sin * self.squash], [sin, cos * self.squash]])

    def _warped(self, clip: Tensor, size: Size) -> Tensor:
        half = np.array(size[::-1]) / 2
        theta = torch.zeros(1, 2, 3)
        theta[0, :, :2] = torch.from_numpy(np.linalg.inv(self._warp()) * half / half[:, None])
        grid = affine_grid(theta, [1, 1, *size], align_corners=False)
        planes = clip.flatten(0, 1)[None]
        return grid_sample(planes, grid, padding_mode="border", align_corners=False).view_as(clip)


def decoding_size(source: Size, size: Size, min_scale: float = 1.0) -> Size:
    """The smallest size to decode at from which the smallest crop still has `size`."""
    scale = min(1.0, max(size[0] / source[0], size[1] / source[1]) / math.sqrt(min_scale))
    return max(1, round(source[0] * scale)), max(1, round(source[1] * scale))
