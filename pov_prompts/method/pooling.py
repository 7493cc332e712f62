"""Describing a clip by its patch tokens, with most weight where the picture changes.

This suppresses a fixed camera's background, as the paper's masking prompts do, but needs no
detector. The pooled features are the clip's *descriptor*.
Axes: `B` clips, `T` steps in time, `N` patches, `D` channels, `R` rows of a descriptor.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

COSINES = 3
ROWS = 5 * COSINES
"""The rows in the descriptor of a clip that has at least `COSINES` frames."""

_TINY = 1e-6  # So a still clip gets even weights, not ones that follow its rounding errors.


def _average(values: Tensor, weights: Tensor) -> Tensor:
    """`[B, T, N, D]` and `[B, T or 1, N]` to `[B, T, D]`."""
    return (weights[:, :, None] @ values)[:, :, 0]


def _shares(change: Tensor, power: int) -> Tensor:
    weights = (change + _TINY) ** power
    return weights / weights.sum(-1, keepdim=True)


def describe_layer(patches: Tensor) -> Tensor:
    """`[B, T, N, D] -> [B, R, D]`: five spatial poolings, each with a short DCT over time."""
    patches = F.layer_norm(patches.float(), patches.shape[-1:])
    steps, count = patches.shape[1:3]
    pooled = [patches.mean(2)]  # The plain mean, which also holds up when the camera moves.
    if steps > 1:
        deviation = patches - patches.mean(1, keepdim=True)
        energy = deviation.square()
        change = energy.mean(-1)
        jumps = (patches[:, 1:] - patches[:, :-1]).square().mean(-1)
        motion = torch.cat([jumps[:, :1], jumps], 1) + torch.cat([jumps, jumps[:, -1:]], 1)
        height = torch.linspace(-1, 1, count, device=patches.device)  # Patches come row by row.
        changing = _shares(change, 1)
        pooled += [
            _average(patches, _shares(change.mean(1, keepdim=True), 2)),  # Patches that change.
            _average(patches, _shares(motion, 2)),  # Patches that move at this step.
            _average(deviation, changing * height),  # How high in the frame the change is.
            # Which channels vary.
            F.normalize((_average(energy, changing) + _TINY).sqrt(), dim=-1),
        ]
    cosines = time_cosines(min(COSINES, steps), steps, patches.device)
    return torch.cat([cosines @ part for part in pooled], 1)


def time_cosines(count: int, steps: int, device: torch.device) -> Tensor:
    """`[count, T]`, the first rows of a cosine transform over time. The first is the mean."""
    times = (torch.arange(steps, device=device) + 0.5) / steps
    return torch.cos(torch.pi * torch.arange(count, device=device)[:, None] * times) / steps


def describe_series(vectors: Tensor) -> Tensor:
    """`[B, T, D] -> [B, R, D]`: a short DCT over time, and the standard deviation."""
    vectors, steps = vectors.float(), vectors.shape[1]
    if steps == 1:
        return vectors
    spread = (vectors.var(1, correction=0, keepdim=True) + _TINY).sqrt()
    with torch.autocast(vectors.device.type, enabled=False):
        return torch.cat(
            [time_cosines(min(COSINES, steps), steps, vectors.device) @ vectors, spread], 1
        )


def describe(layers: Sequence[Tensor]) -> Tensor:
    """Several layers' descriptors side by side, in float32 even under autocast."""
    with torch.autocast(layers[0].device.type, enabled=False):
        return torch.cat([describe_layer(patches) for patches in layers], -1)


def folded(descriptors: Tensor, most: int) -> Tensor:
    """Flatten `[B, R, D]` to at most `most` values, summing equal chunks of channels if needed."""
    rows, channels = descriptors.shape[1:]
    folds = _folds(rows, channels, most)
    padded = F.pad(descriptors, (0, -channels % folds))
    return padded.unflatten(-1, (folds, -1)).sum(2).flatten(1)


def folded_width(rows: int, channels: int, most: int) -> int:
    """The number of values that `folded` gives."""
    return rows * -(-channels // _folds(rows, channels, most))


def _folds(rows: int, channels: int, most: int) -> int:
    return -(-channels // (most // rows))
