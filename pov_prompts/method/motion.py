"""Describing which way things move in a clip, from optical flow. Image features hardly see that.

The flow is pyramidal Lucas-Kanade, written in plain tensor operations so that it runs on any device
and exports to ONNX. Axes: `B` clips, `T` steps in time, `H` and `W` the picture.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from pov_prompts.method.pooling import time_cosines

SIDE = 48
"""Flow is found on pictures of about this many pixels a side, and at a half and a quarter of it."""

DIRECTIONS, CELLS, COSINES = 8, 3, 4
_GROUPS = ((DIRECTIONS * CELLS**2 * COSINES, 0.12), (2 * DIRECTIONS * COSINES, 0.12))
"""The number of grid and of whole-picture features, each with its weight in a ridge fit."""

SIZE = sum(count for count, _ in _GROUPS)
_WINDOW = 1.5  # The standard deviation of the Lucas-Kanade window, in pixels.
_DAMPING = 0.01  # Where a window has less texture than this, it keeps the coarser level's flow.


def _smoothing(size: int, source: int, width: float, like: Tensor) -> Tensor:
    """`[size, source]`: resamples an axis under a Gaussian of `width` pixels of the result."""
    new, old = ((torch.arange(n, device=like.device) + 0.5) / n for n in (size, source))
    return (((new[:, None] - old) * size / width).square() / -2).softmax(1)


def _resampled(planes: Tensor, height: int, width: int, blur: float) -> Tensor:
    rows = _smoothing(height, int(planes.shape[-2]), blur, planes)
    return rows @ planes @ _smoothing(width, int(planes.shape[-1]), blur, planes).T


def _gradients(planes: Tensor) -> tuple[Tensor, Tensor]:
    padded = F.pad(planes, (1, 1, 1, 1), mode="replicate")
    return (
        (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]) / 2,
        (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]) / 2,
    )


def _refined(first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
    """One Lucas-Kanade step on pairs of frames `[N, 1, H, W]`, from `flow: [N, 2, H, W]`."""
    height, width = map(int, first.shape[-2:])
    rows, columns = (torch.arange(n, device=flow.device) + 0.5 for n in (height, width))
    places = [(columns + flow[:, 0]) * (2 / width), (rows[:, None] + flow[:, 1]) * (2 / height)]
    moved = F.grid_sample(
        second, torch.stack(places, -1) - 1, padding_mode="border", align_corners=False
    )
    x, y = _gradients((first + moved) / 2)
    t = moved - first - x * flow[:, :1] - y * flow[:, 1:]
    pull = 0.9 * _DAMPING * flow  # Below 1, so that flow decays in regions with no texture.
    products = [x * x, x * y, y * y, x * t - pull[:, :1], y * t - pull[:, 1:]]
    xx, xy, yy, xt, yt = _resampled(torch.cat(products, 1), height, width, _WINDOW).unbind(1)
    xx, yy = xx + _DAMPING, yy + _DAMPING
    return torch.stack([xy * yt - yy * xt, xy * xt - xx * yt], 1) / (xx * yy - xy * xy)[:, None]


def optical_flow(grey: Tensor) -> Tensor:
    """`[B, T, H, W] -> [B, T - 1, 2, h, w]`: rightward and downward, in pixels of the result."""
    steps, height, width = map(int, grey.shape[1:])
    grey = grey - grey.mean((1, 2, 3), keepdim=True)
    grey = grey / (grey.square().mean((1, 2, 3), keepdim=True) + 1e-5).sqrt()
    scale = SIDE / 4 / math.sqrt(height * width)
    coarsest = [max(2, round(scale * side)) for side in (height, width)]
    flow = None
    for level in (1, 2, 4):
        size = (level * coarsest[0], level * coarsest[1])
        frames = _resampled(grey, *size, 0.5)
        first, second = (part.reshape(-1, 1, *size) for part in (frames[:, :-1], frames[:, 1:]))
        if flow is None:
            flow = torch.zeros_like(first).repeat(1, 2, 1, 1)
        else:
            flow = 2 * _resampled(flow, *size, 1.0)
        for _ in range(2 if level < 4 else 1):
            flow = _refined(first, second, flow)
    assert flow is not None
    return flow.reshape(-1, steps - 1, *map(int, flow.shape[1:]))


def _shares(amounts: Tensor) -> Tensor:
    """`[B, T, R, h, w] -> [B, T, R]`, divided by the clip's mean to be invariant to speed."""
    totals = amounts.mean((3, 4))
    return totals / (totals.mean((1, 2), keepdim=True) + 1e-5)


def describe_motion(grey: Tensor) -> Tensor:
    """`[B, T, H, W] -> [B, SIZE]`, in float32. Each of three parts is summarised over time.

    They are the flow in each direction in a grid of cells, the same over the whole picture, and the
    flow's divergence, curl and shear, which a camera's own panning does not change.
    """
    with torch.autocast(grey.device.type, enabled=False):
        flow = optical_flow(grey.float()) / SIDE
        flow = _resampled(flow, int(flow.shape[-2]) // 2, int(flow.shape[-1]) // 2, 0.3)
        angles = torch.arange(DIRECTIONS, device=flow.device)[:, None, None] * 2 * math.pi
        right, down = flow[:, :, :1], flow[:, :, 1:]
        along = right * (angles / DIRECTIONS).cos() + down * (angles / DIRECTIONS).sin()
        speed = (right.square() + down.square() + 1e-14).sqrt()
        directed = (along - speed * math.cos(2 * math.pi / DIRECTIONS)).relu()
        (ux, vx), (uy, vy) = (part.unbind(1) for part in _gradients(flow.flatten(0, 1)))
        strain = torch.stack([ux + vy, vx - uy, ux - vy, vx + uy], 1)
        strain = torch.cat([strain, -strain], 1).relu().reshape(directed.shape)
        grid = _resampled(directed, CELLS, CELLS, 0.4).flatten(2)
        cosines = time_cosines(COSINES, int(flow.shape[1]), flow.device)
        parts = (grid, _shares(directed), _shares(strain))
        return torch.cat([(cosines @ (part + 1e-6).sqrt()).flatten(1) for part in parts], 1)


def emphasis(width: int, with_motion: bool) -> Tensor:
    """Weights `[width]`, summing to 1, for the standardised features of a ridge fit.

    The optical-flow features come last. They are so few that at equal weights they would have
    almost no effect.
    """
    groups = [(width - SIZE, 1.0), *_GROUPS] if with_motion else [(width, 1.0)]
    weights = torch.cat([torch.full((n,), total / n, device="cpu") for n, total in groups])
    return weights / weights.sum()
