"""Clips from fixed cameras, changed to look as if a head or a ceiling camera had filmed them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import InputError
from pov_prompts._utils.identity import job_hash
from pov_prompts.method.motion import optical_flow
from pov_prompts.training.cache import digest_of, item_keys
from pov_prompts.training.feed import Items

KINDS = {"following": 0.75, "turned": 0.5}
"""Each kind of simulated view, and the share of the training clips that is copied for it."""


def _uniform(low: float, high: float, *shape: int) -> Tensor:
    return low + (high - low) * torch.rand(shape)


def _sway(steps: int, *shape: int) -> Tensor:
    """`[T, *shape]`: about one period of a sine wave, in a random phase."""
    times = torch.linspace(0, 1, steps).view(-1, *[1] * len(shape))
    return (2 * math.pi * (_uniform(0.5, 1.5, *shape) * times + torch.rand(shape))).sin()


def _warped(clip: Tensor, centres: Tensor, zoom: Tensor, angle: Tensor, squash: Tensor) -> Tensor:
    """Cut a turned window out of each frame of `[C, T, H, W]`, around `centres` from -1 to 1."""
    frames, aspect = clip.transpose(0, 1), clip.shape[2] / clip.shape[3]
    cos, sin = (zoom * part * torch.ones(len(frames)) for part in (angle.cos(), angle.sin()))
    rows = [cos, -sin * squash * aspect, centres[:, 0], sin / aspect, cos * squash, centres[:, 1]]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(frames.shape), False)
    return F.grid_sample(frames, grid, padding_mode="border", align_corners=False).transpose(0, 1)


def _centres_of_motion(clip: Tensor) -> Tensor:
    """`[T, 2]`. An arm moves more than its hand, so these keep close to the picture's centre."""
    energy = optical_flow(clip.mean(0)[None])[0].square().sum(1)
    energy = torch.cat([energy[:1], energy]) + torch.cat([energy, energy[-1:]])
    energy = energy + energy.mean(0) / 2 + 1e-12
    profiles = (energy.sum(1), energy.sum(2))
    return 0.35 * torch.stack(
        [p @ torch.linspace(-1, 1, p.shape[1]) / p.sum(1) for p in profiles], 1
    )


def following(clip: Tensor, boxes: Tensor | None) -> Tensor:
    """A swaying close-up that follows the hands and the object or, with no boxes, the motion."""
    steps, height, width = clip.shape[1:]
    centres = torch.full((steps, 2), torch.nan)
    if boxes is not None:
        if boxes.shape != (steps, 3, 4):
            raise InputError(f"A clip's boxes must be [{steps}, 3, 4], not {list(boxes.shape)}.")
        centres = boxes.reshape(steps, -1, 2).nanmean(1) / torch.tensor([width, height]) * 2 - 1
        centres = torch.where(centres.isnan(), centres.nanmean(0), centres)
    if centres.isnan().any():
        centres = _centres_of_motion(clip)
    zoom = _uniform(0.4, 0.7) * (1 + 0.08 * _sway(steps))
    angle = _uniform(-0.5, 0.5) + 0.1 * _sway(steps)
    return _warped(clip, centres + 0.04 * _sway(steps, 2), zoom, angle, torch.ones(()))


def turned(clip: Tensor) -> Tensor:
    """Turned by any angle and squashed or stretched, as a camera overhead might see it."""
    centres = _uniform(-0.1, 0.1, 2).expand(clip.shape[1], 2)
    angle = _uniform(-math.pi, math.pi)
    return _warped(clip, centres, _uniform(0.75, 1), angle, _uniform(0.7, 1.3))


@dataclass
class Simulated:
    """Item i is `clips[i]`, a `[C, T, H, W]` input, as one of the `KINDS`."""

    clips: Items
    kind: str
    boxes: Items | None = None
    seed: int = 0

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> Tensor:
        clip, given = self.clips[index], self.boxes if self.kind == "following" else None
        boxes = None if given is None else torch.as_tensor(given[index]).cpu().float()
        pixels = clip.cpu().float()
        with torch.random.fork_rng(devices=[]), cpu_by_default():
            # Seeded by the pixels, so that the copy is the same in any split, and can be cached.
            torch.default_generator.manual_seed(int(digest_of([self.seed, pixels])[:12], 16))
            return (turned(pixels) if self.kind == "turned" else following(pixels, boxes)).to(clip)

    def keys_of(self, indices: Sequence[int]) -> list[str]:
        parts = [
            item_keys(items, indices) for items in (self.clips, self.boxes) if items is not None
        ]
        return [job_hash(self.kind, self.seed, keys) for keys in zip(*parts, strict=True)]
