"""Framing and augmenting a clip together with its boxes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.extras import naming_extras
from pov_prompts.data.video.timing import Size

with naming_extras():
    from torchvision.transforms.v2 import functional


@dataclass(frozen=True)
class Augmentation:
    """Random changes to training clips. One draw serves all the frames of a clip.

    Attributes:
        flip: Mirror half of the clips. Only for actions that do not depend on left and right.
        min_scale: The least share of the clip's area that the picture shrinks to. When cropping,
            the least share that a crop keeps of the largest possible crop's area.
        rotation: The most degrees by which to turn the picture, either way.
        foreshortening: The largest share by which to squash its height, as a higher camera would.
        warp_share: The share of clips that are turned and squashed.
        close_up_share: The share of the others that zoom in on a part, instead of shrinking.
    """

    flip: bool = False
    min_scale: float = 0.6
    rotation: float = 0.0
    foreshortening: float = 0.0
    warp_share: float = 1.0
    close_up_share: float = 0.0

    def __post_init__(self) -> None:
        ranges = {
            "min_scale": (0.01, 1),
            "rotation": (0, 180),
            "foreshortening": (0, 0.9),
            "warp_share": (0, 1),
            "close_up_share": (0, 1),
        }
        for name, (low, high) in ranges.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise InputError(f"{name} is {value}, but must be from {low} to {high}.")

    def draw(self, *, crop: bool | float = False) -> Transform:
        """Draw one clip's changes from torch's global generator."""
        area, x, y, flip, turn, squash, warp, close_up = torch.rand(8, device="cpu").tolist()
        warped = warp < self.warp_share
        return Transform(
            # A numeric `crop` applies only to evaluation's centre crop. Here the area is random.
            crop=bool(crop),
            close_up=close_up < self.close_up_share,
            area=1 - (1 - self.min_scale) * area,
            position=(x, y),
            flip=self.flip and flip < 0.5,
            angle=warped * self.rotation * (2 * turn - 1),
            squash=1 - warped * self.foreshortening * squash,
        )


class _Layout(NamedTuple):
    """Which part of the source is shown, and where in the clip.

    Attributes:
        window: The part's top, left, height and width in the source.
        size: What it is resized to.
        shift: Pixels (x, y) from the clip's centre to the part's.
    """

    window: tuple[int, int, int, int]
    size: Size
    shift: np.ndarray


@dataclass(frozen=True)
class Transform:
    """Resize, flip, squash and turn, in that order. By default the picture just fills the clip.

    Attributes:
        crop: Cut out a part that has the clip's shape: the largest, or this share of its height and
            width. Otherwise all of the picture stays in sight, and its border pixels fill the rest
            of the clip.
        close_up: Crop a part with the picture's own aspect ratio. Turned or squashed clips are
            always cropped like this. If they were padded, a model could recognise simulated
            viewpoints by the padding, which real cameras do not have.
        area: The most of the clip that the picture covers, or a crop's share of the largest crop.
        position: Where the picture or the crop lies, from (0, 0) at the top left to (1, 1).
    """

    crop: bool | float = False
    area: float = 1.0
    position: tuple[float, float] = (0.5, 0.5)
    flip: bool = False
    angle: float = 0.0
    squash: float = 1.0
    close_up: bool = False

    def clip(self, frames: np.ndarray, size: Size) -> Tensor:
        """Turn uint8 `[T, h, w, 3]` frames into a new uint8 `[T, 3, H, W]` clip."""
        layout = self._layout(frames.shape[1:3], size)
        pixels = torch.from_numpy(frames).permute(0, 3, 1, 2)
        pixels = functional.resized_crop(pixels, *layout.window, list(layout.size))
        clip = pixels.clone(memory_format=torch.contiguous_format)
        if self.flip:
            clip = functional.horizontal_flip(clip)
        if self._is_warped:
            return self._warped(clip.float(), size).round_().clamp_(0, 255).byte()
        if layout.size == size:
            return clip
        room = np.subtract(size, layout.size)
        before = np.rint(room / 2 + layout.shift[::-1]).astype(int)
        margins = np.stack([[0, 0, *before], [0, 0, *room - before]], 1)
        return torch.from_numpy(np.pad(clip.numpy(), margins, "edge"))

    def boxes(self, corners: np.ndarray, source: Size, size: Size) -> Tensor:
        """Move `[T, 3, 4]` boxes from shares of the `source` frames to pixels of the clip.

        Boxes are not cut at the border, which would move their centres. One whose centre has left
        the picture becomes NaN.
        """
        (top, left, height, width), resized, shift = self._layout(source, size)
        part, output = np.array(resized[::-1]), np.array(size[::-1])
        points = (corners.reshape(-1, 3, 2, 2) * source[::-1] - (left, top)) / (width, height)
        centres, halves = (points.mean(2) - 0.5) * part, np.ptp(points, axis=2) / 2 * part
        inside = (np.abs(centres) <= part / 2).all(-1)
        matrix = self._warp() * (-1 if self.flip else 1, 1)
        centres, halves = centres @ matrix.T + shift, halves @ np.abs(matrix).T
        inside &= (np.abs(centres) <= output / 2).all(-1)
        moved = np.concatenate([centres - halves, centres + halves], -1) + np.tile(output / 2, 2)
        moved[~inside] = np.nan
        return torch.from_numpy(moved[:, [1, 0, 2]] if self.flip else moved).float().contiguous()

    def _layout(self, source: tuple[int, ...], size: Size) -> _Layout:
        x, y = self.position
        if self.crop or self.close_up or self._is_warped:
            shape = size if self.crop else (source[0], source[1])
            scale = min(source[0] / shape[0], source[1] / shape[1]) * math.sqrt(self.area)
            height, width = _scaled(shape, scale * (self.crop or 1))
            top, left = round((source[0] - height) * y), round((source[1] - width) * x)
            return _Layout((top, left, height, width), size, np.zeros(2))
        resized = _scaled(size, math.sqrt(self.area))
        room = np.subtract(size, resized)[::-1]
        return _Layout((0, 0, source[0], source[1]), resized, np.rint(room * (x, y)) - room / 2)

    @property
    def _is_warped(self) -> bool:
        return bool(self.angle or self.squash != 1)

    def _warp(self) -> np.ndarray:
        """The matrix that squashes and turns pixel offsets (x, y) from the picture's centre."""
        cos, sin = math.cos(math.radians(self.angle)), math.sin(math.radians(self.angle))
        return np.array([[cos, -sin * self.squash], [sin, cos * self.squash]])

    def _warped(self, clip: Tensor, size: Size) -> Tensor:
        half = np.array(size[::-1]) / 2
        theta = np.c_[np.linalg.inv(self._warp()) * half / half[:, None], np.zeros(2)]
        grid = affine_grid(torch.from_numpy(theta).float()[None], [1, 1, *size], False)
        planes = grid_sample(
            clip.flatten(0, 1)[None], grid, padding_mode="border", align_corners=False
        )
        return planes.view(*clip.shape[:2], *size)


def decoding_size(source: Size, size: Size, *, crop: bool | float, min_scale: float = 1.0) -> Size:
    """The smallest size to decode at that loses no detail of a clip of `size`."""
    if not crop:
        height, width = _scaled(size, min_scale**-0.5)
        return min(source[0], height), min(source[1], width)
    scale = max(size[0] / source[0], size[1] / source[1]) / min(crop, math.sqrt(min_scale))
    return _scaled(source, min(1.0, scale))


def _scaled(size: Size, scale: float) -> Size:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
