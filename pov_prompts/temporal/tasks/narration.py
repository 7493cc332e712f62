"""HiERO's contrastive losses: between nodes and narrations, and among the nodes of a thread."""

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
    """InfoNCE with several positives, averaged over the anchors that have one.

    All arguments are `[..., anchors, others]`. `counted` marks the pairs in the denominator. With
    no positives the loss is zero.
    """
    anchors = positive.any(-1)
    logits = similarity[anchors].float() / TEMPERATURE
    part, whole = (logits.where(m[anchors], -math.inf).logsumexp(1) for m in (positive, counted))
    return (whole - part).sum() / anchors.sum().clamp(min=1)


def thread_loss(nodes: Nodes, threads: Tensor) -> Tensor:
    """Contrast nodes within a video. A node's positives are the other nodes of its thread."""
    unit = normalize(nodes.filled(), dim=2)
    others = ~torch.eye(unit.shape[1], dtype=torch.bool, device=unit.device)
    counted = nodes.mask[..., None] & nodes.mask[:, None] & others
    return contrastive_loss(
        unit @ unit.mT, counted & (threads[..., None] == threads[:, None]), counted
    )


def alignment_loss(video: Tensor, text: Tensor, positive: Tensor, sentences: Tensor) -> Tensor:
    """The symmetric contrastive loss of nodes `[N, C]` and narrations `[M, C]`.

    `positive: [N, M]` marks the matching pairs. `sentences: [M]` gives equal sentences the same id,
    so that a repeat of a node's own sentence is not used as a negative.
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
    """Embeds nodes and sentences in one space. A narration is placed at its action's midpoint."""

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
