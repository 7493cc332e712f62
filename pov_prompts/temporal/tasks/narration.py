"""HiERO's training task: align nodes with narrations, and draw each functional thread together."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pov_prompts.temporal.config import Config
from pov_prompts.temporal.graph import Nodes
from pov_prompts.temporal.tasks.classification import Task
from pov_prompts.temporal.tasks.samples import IGNORE, Sample, Video

TEMPERATURE = 0.05
NEAR_SECONDS = 1.0


def contrastive_loss(similarity: Tensor, positive: Tensor, counted: Tensor) -> Tensor:
    """The mean of -log(positives' share of the counted) over anchors that have a positive.

    All are `[..., anchors, others]`. With no such anchor the loss is zero.
    """
    anchors = positive.any(-1)
    logits = similarity[anchors].float() / TEMPERATURE
    part, whole = (logits.where(m[anchors], -math.inf).logsumexp(1) for m in (positive, counted))
    return (whole - part).sum() / anchors.sum().clamp(min=1)


def thread_loss(nodes: Nodes, threads: Tensor) -> Tensor:
    """Each node against the other nodes of its video. A node is not its own positive."""
    unit = normalize(nodes.filled(), dim=2)
    others = ~torch.eye(unit.shape[1], dtype=torch.bool, device=unit.device)
    counted = nodes.mask[..., None] & nodes.mask[:, None] & others
    return contrastive_loss(
        unit @ unit.mT, counted & (threads[..., None] == threads[:, None]), counted
    )


def alignment_loss(video: Tensor, text: Tensor, positive: Tensor, sentences: Tensor) -> Tensor:
    """Nodes `[N, C]` against narrations `[M, C]`, both ways, given `positive: [N, M]`.

    `sentences: [M]` numbers the distinct sentences: a repeat of a positive is never a negative.
    """
    rows, columns = positive.any(1), positive.any(0)
    positive, sentences = positive[rows][:, columns], sentences[columns]
    similarity = normalize(video[rows], dim=1) @ normalize(text[columns], dim=1).T
    repeats = positive.float() @ (sentences[:, None] == sentences).float() > 0
    counted = positive | ~repeats
    return contrastive_loss(similarity, positive, counted) + contrastive_loss(
        similarity.T, positive.T, counted.T
    )


class Narration(Task):
    """Puts nodes and sentence embeddings in one space. A narration's time is its centre."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        width = config.width
        self.text = nn.Sequential(
            nn.Linear(config.text_size, width), nn.ReLU(), nn.Linear(width, width)
        )

    def new_head(self) -> nn.Module:
        return nn.Identity()

    def samples(self, x: Tensor, video: Video) -> list[Sample]:
        if video.narrations is None:
            return []
        times = torch.tensor([(action.start + action.end) / 2 for action in video.actions])
        present = torch.ones(len(times), dtype=torch.long)
        return [
            {"x": x, "narrations": video.narrations, "times": times.float(), "present": present}
        ]

    def loss(self, output: Tensor, levels: list[Nodes], batch: Sample) -> Tensor:
        nodes, narrated = levels[0], batch["present"] != IGNORE
        gap = (nodes.times[nodes.mask][:, None] - batch["times"][narrated]).abs()
        same_video = nodes.mask.nonzero()[:, :1] == narrated.nonzero()[:, 0]
        near = gap <= max(NEAR_SECONDS, self.config.node_seconds / 2)
        narrations = batch["narrations"][narrated]
        sentences = (
            narrations.unique(dim=0, return_inverse=True)[1]
            if narrated.any()
            else narrated[narrated]
        )
        total = alignment_loss(
            output[nodes.mask], self.text(narrations), same_video & near, sentences
        )
        for level in levels:
            if level.threads is not None:
                total = total + self.config.thread_weight * thread_loss(level, level.threads)
        return total
