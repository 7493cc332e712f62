"""Detection of moments: every node of the pyramid proposes a scored interval."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pov_prompts._utils.extras import naming_extras
from pov_prompts.temporal.config import Config
from pov_prompts.temporal.graph import Nodes, gather
from pov_prompts.temporal.layers import mlp
from pov_prompts.temporal.segments import Segment, tiou
from pov_prompts.temporal.tasks.classification import Action, Task
from pov_prompts.temporal.tasks.samples import Sample, Video

MIN_SCORE = 0.001
MIN_SECONDS = 0.05
MAX_PER_LEVEL = 5000
MAX_PER_VIDEO = 2000


def _level_of_nodes(levels: list[Nodes]) -> Tensor:
    return torch.cat(
        [torch.full_like(n.mask[0], i, dtype=torch.long) for i, n in enumerate(levels)]
    )


class _Detector(nn.Module):
    """Gives `[B, N, classes + 2]`: logits, then each node's seconds to the start and the end."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        last = nn.Linear(width, len(config.actions))
        nn.init.constant_(last.bias, -math.log(99))
        self.classes = nn.Sequential(
            mlp(2 * width, width, width), nn.LayerNorm(width), nn.ReLU(), last
        )
        self.extent = mlp(width, width, 2)
        self.scales = nn.Parameter(torch.ones(config.levels))

    def forward(self, rows: Tensor, levels: list[Nodes]) -> Tensor:
        context = levels[0].with_x(rows[:, : levels[0].x.shape[1]]).mean()[:, None].expand_as(rows)
        level = _level_of_nodes(levels)
        # Adding 1 makes the ReLU's input positive at initialisation, so gradients flow.
        extent = (self.extent(rows) + 1).relu() * (self.scales[level] * 2**level)[:, None]
        return torch.cat([self.classes(torch.cat([rows, context], 2)), extent], 2)


class Moments(Task):
    """Finds each action as an interval. Unlike segments, moments may overlap."""

    all_levels = True
    positives: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.register_buffer("positives", torch.tensor(100.0))

    def new_head(self) -> nn.Module:
        return _Detector(self.config)

    def samples(self, x: Tensor, video: Video) -> list[Sample]:
        targets = torch.tensor([a.label - 1 for a in self.config.numbered(video.actions)]).long()
        return [Action.question(x, video.actions) | {"targets": targets}]

    def align(self, levels: list[Nodes], batch: Sample) -> Tensor:
        return torch.cat([nodes.x for nodes in levels], 1)

    def score(self, head: nn.Module, rows: Tensor, levels: list[Nodes]) -> Tensor:
        return head(rows, levels)

    @naming_extras()
    def loss(self, output: Tensor, levels: list[Nodes], batch: Sample) -> Tensor:
        from torchvision.ops import (
            sigmoid_focal_loss,
        )  # Slow to import, and only training needs it.

        mask = torch.cat([nodes.mask for nodes in levels], 1)
        # Pad with an empty span, so that videos with no actions need no special case.
        spans = functional.pad(batch["spans"], (0, 0, 0, 1))
        positive, owner, extent = assign(levels, spans)
        classes = functional.pad(batch["targets"], (0, 1)).gather(1, owner).clamp(min=0)
        logits = output[..., :-2].float()
        wanted = functional.one_hot(classes, logits.shape[2]) * positive[..., None]
        total = sigmoid_focal_loss(logits[mask], wanted[mask].float(), reduction="sum")
        total = total + distance_iou_loss(output[..., -2:][positive], extent[positive]).sum()
        if self.training:
            self.positives.lerp_(positive.sum().clamp(min=1).float(), 0.1)
        return total / self.positives.clone()


def assign(levels: list[Nodes], spans: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give each node the shortest of `spans: [B, Q, 2]` that contains it and suits its level.

    Returns a mask of the nodes that got one, `[B, N]`, the index of each node's span, `[B, N]`, and
    the seconds from the node to its start and end, `[B, N, 2]`.
    """
    times, level = torch.cat([nodes.times for nodes in levels], 1), _level_of_nodes(levels)
    back, on = times[..., None] - spans[:, None, :, 0], spans[:, None, :, 1] - times[..., None]
    low = torch.where(level == 0, 0, 2**level)[:, None]
    high = torch.where(level == len(levels) - 1, math.inf, 4 * 2**level)[:, None]
    far = back.maximum(on)
    fits = (back > 0) & (on > 0) & (low <= far) & (far <= high)
    length, owner = (back + on).where(fits, math.inf).min(2)
    start, end = gather(spans, owner).unbind(2)
    positive = length.isfinite() & torch.cat([nodes.mask for nodes in levels], 1)
    return positive, owner, torch.stack([times - start, end - times], 2)


def distance_iou_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """1 - tIoU + (centre gap / enclosing length)², for extents `[N, 2]` about the same nodes."""
    overlap, enclosing = predicted.minimum(true).sum(1), predicted.maximum(true).sum(1)
    gap = (predicted - true).diff()[:, 0] / 2
    return 1 - overlap / enclosing + (gap / enclosing).square()


def decode_moments(output: Tensor, levels: list[Nodes], end: float) -> list[Segment]:
    """The moments of one unpadded video, best first, from the head's `output: [N, classes + 2]`."""
    found = []
    for nodes, rows in zip(levels, output.split([n.x.shape[1] for n in levels]), strict=True):
        chances = rows[:, :-2].sigmoid()
        scores, index = chances.flatten().topk(min(MAX_PER_LEVEL, chances.numel()))
        node, label = index // chances.shape[1], index % chances.shape[1] + 1
        start = (nodes.times[0, node] - rows[node, -2]).clamp(min=0)
        stop = (nodes.times[0, node] + rows[node, -1]).clamp(max=end)
        kept = (scores > MIN_SCORE) & (stop - start > MIN_SECONDS)
        found.append(torch.stack([start, stop, label, scores], 1)[kept])
    table = torch.cat(found).cpu().double().numpy()
    moments = [
        Segment(start, stop, int(label), score)
        for label in np.unique(table[:, 2])
        for start, stop, score in soft_nms(table[table[:, 2] == label][:, [0, 1, 3]])
    ]
    return sorted(moments, key=lambda moment: -moment.score)[:MAX_PER_VIDEO]


def soft_nms(rows: np.ndarray) -> list[list[float]]:
    """Soft-NMS of (start, end, score) rows: each kept row scales the others by exp(-tIoU² / 2)."""
    kept: list[list[float]] = []
    while len(rows) and len(kept) < MAX_PER_VIDEO:
        best = rows[:, 2].argmax()
        kept.append(rows[best].tolist())
        scores = rows[:, 2] * np.exp(-(tiou(rows[best, None, :2], rows[:, :2])[0] ** 2) / 2)
        scores[best] = 0
        rows = np.c_[rows[:, :2], scores][scores > MIN_SCORE]
    return kept
