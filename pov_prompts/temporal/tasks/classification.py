"""Classification tasks on nodes, spans, whole graphs, future nodes and edges.

A task cuts training samples from a labelled video, and pools the backbone's nodes into one feature
vector for each prediction (`align`). It owns a neck (an MLP on the nodes), a head and a loss.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pov_prompts.temporal.config import Config, parts
from pov_prompts.temporal.graph import Nodes, gather, span_mean
from pov_prompts.temporal.layers import GatedConv, mlp
from pov_prompts.temporal.segments import Segment, labels_at, spans
from pov_prompts.temporal.tasks.samples import IGNORE, Sample, Video
from pov_prompts.temporal.tasks.scripts import Scripts

WINDOW = 16  # nodes in the samples that are cut out of a video


def _index(names: list[str], name: str) -> int:
    return names.index(name) if name in names else -1


class Task(nn.Module):
    """The base of all tasks. By default, one prediction for each node of the finest level."""

    all_levels = False
    support_weight = 1.0

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.neck = mlp(config.width, config.width, config.width)
        self.head = self.new_head()

    @property
    def sizes(self) -> list[int]:
        """The number of classes in each label set. The sets' logits are concatenated."""
        return [len(names) for names in self.config.label_sets]

    def new_head(self) -> nn.Module:
        return self._classifier(self.config.width)

    def _classifier(self, size: int) -> nn.Module:
        if self.config.system == "egopack":
            return nn.Sequential(nn.Dropout(self.config.dropout), nn.Linear(size, sum(self.sizes)))
        return mlp(size, min(self.config.width, 512), sum(self.sizes), depth=2)

    def samples(self, x: Tensor, video: Video) -> list[Sample]:
        """Cut samples from a video whose nodes are `x`. Random draws use the global seed."""
        raise NotImplementedError

    def align(self, levels: list[Nodes], batch: Sample) -> Tensor:
        return levels[0].x

    def score(self, head: nn.Module, rows: Tensor, levels: list[Nodes]) -> Tensor:
        return head(rows)

    def loss(self, output: Tensor, levels: list[Nodes], batch: Sample) -> Tensor:
        """Cross-entropy of `output: [B, Q, classes]` against `targets: [B, Q, sets]`, summed."""
        targets = batch["targets"].flatten(0, 1)
        sets = zip(output.flatten(0, 1).split(self.sizes, 1), targets.T, strict=True)
        total = sum(functional.cross_entropy(*pair, reduction="sum") for pair in sets)
        return total / (targets[:, 0] != IGNORE).sum().clamp(min=1)

    def targets(self, actions: Sequence[Segment]) -> Tensor:
        """Each action's class in each label set, `[Q, sets]`; -1 if the model does not know it."""
        sets = self.config.label_sets
        ids = [list(map(_index, sets, parts(action), strict=False)) for action in actions]
        return torch.tensor(ids, dtype=torch.long).view(-1, len(sets))

    def between(self, x: Tensor, start: float, end: float) -> slice:
        """The nodes whose centres lie in a span; at least one."""
        first, stop = (math.ceil(time / self.config.node_seconds - 0.5) for time in (start, end))
        first = min(max(first, 0), len(x) - 1)
        return slice(first, min(max(stop, first + 1), len(x)))


class Segmentation(Task):
    """Node task: the action, or background, at every moment."""

    @property
    def sizes(self) -> list[int]:
        return [len(self.config.actions) + 1]

    def samples(self, x: Tensor, video: Video) -> list[Sample]:
        times = (np.arange(len(x)) + 0.5) * self.config.node_seconds
        labels = labels_at(self.config.numbered(video.actions), times)
        return [{"x": x, "targets": torch.from_numpy(labels)[:, None]}]


class Action(Task):
    """Node task: the action in a given span, seen in the context of its video."""

    def samples(self, x: Tensor, video: Video) -> list[Sample]:
        return [self.question(x, video.actions) | {"targets": self.targets(video.actions)}]

    @staticmethod
    def question(x: Tensor, segments: Sequence[Segment]) -> Sample:
        return {"x": x, "spans": torch.from_numpy(spans(segments)).float()}

    def align(self, levels: list[Nodes], batch: Sample) -> Tensor:
        return span_mean(levels[0], batch["spans"])


class Boundary(Task):
    """Node task, shaped like Ego4D's point of no return: where in a window an action starts."""

    support_weight = 0.01

    def new_head(self) -> nn.Module:
        return nn.Linear(self.config.width, 1)

    def samples(self, x: Tensor, video: Video) -> list[Sample]:
        samples = []
        starts = [self.between(x, action.start, action.end).start for action in video.actions]
        bounds = [-1, *starts, len(x)]
        for before, node, after, action in zip(
            bounds, starts, bounds[2:], video.actions, strict=False
        ):
            # Place the window at random, so that guessing its middle does not work, and trim it so
            # that no other action starts in it.
            first = node - int(torch.randint(WINDOW, ()))
            first, stop = max(first, before + 1), min(first + WINDOW, after)
            if first <= node < stop and stop - first > 1:
                targets = (torch.arange(first, stop) == node).long()
                time = torch.tensor([action.start - first * self.config.node_seconds])
                samples.append({"x": x[first:stop], "targets": targets, "time": time})
        return samples

    def loss(self, output: Tensor, levels: list[Nodes], batch: Sample) -> Tensor:
        logits, targets = output[batch["mask"]][:, 0], batch["targets"][batch["mask"]]
        return functional.binary_cross_entropy_with_logits(logits, targets.to(logits))


class Activity(Task):
    """Graph task: one class for the whole video."""

    @property
    def sizes(self) -> list[int]:
        return [len(self.config.activities)]

    def samples(self, x: Tensor, video: Video) -> list[Sample]:
        if video.activity is None:
            return []
        return [
            {"x": x, "targets": torch.tensor([[_index(self.config.activities, video.activity)]])}
        ]

    def align(self, levels: list[Nodes], batch: Sample) -> Tensor:
        nodes = levels[0]
        return (nodes.max() if self.config.system == "egopack" else nodes.mean())[:, None]


def pauses(video: Video, node_seconds: float) -> list[tuple[int, int]]:
    """Where to anticipate from: each action's index but the first, and the nodes seen before it."""
    cuts = [min(before.end, after.start) for before, after in pairwise(video.actions)]
    counts = [int(cut / node_seconds + 1e-6) for cut in cuts]
    return [(index, count) for index, count in enumerate(counts, 1) if count]


class History(Segmentation):
    """The `next` task with scripts: it segments the video so far, and `Scripts` continues it."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.scripts = Scripts(config.scripts, len(config.actions))

    def samples(self, x: Tensor, video: Video) -> list[Sample]:
        # Cut the video between two actions, as at prediction time. Whole videos mostly end in
        # background, and a model trained only on those would predict it at every end.
        (whole,) = super().samples(x, video)
        if not (cuts := [n for _, n in pauses(video, self.config.node_seconds) if n < len(x)]):
            return [whole]
        cut = cuts[int(torch.randint(len(cuts), ()))]
        return [{k: v[part] for k, v in whole.items()} for part in (slice(cut), slice(cut, None))]


class Next(Task):
    """The papers' `next` task, which classifies nodes that stand for future actions.

    The input is cut off before the backbone, so nothing of the future leaks in.
    """

    def new_head(self) -> nn.Module:
        classifier = self._classifier(self.config.width)
        if self.config.system == "egopack":
            return classifier
        return nn.Sequential(_FutureNodes(self.config.width, self.config.future), classifier)

    def samples(self, x: Tensor, video: Video) -> list[Sample]:
        future = self.config.future
        padded = functional.pad(self.targets(video.actions), (0, 0, 0, future), value=IGNORE)
        return [
            {"x": x[:seen][-WINDOW:], "targets": padded[index : index + future]}
            for index, seen in pauses(video, self.config.node_seconds)
        ]

    def align(self, levels: list[Nodes], batch: Sample) -> Tensor:
        nodes = levels[0]
        if self.config.system != "egopack":
            return nodes.max()[:, None]
        ahead = torch.arange(self.config.future, device=nodes.x.device)
        return gather(nodes.x, batch["mask"].sum(1, keepdim=True) + ahead)


class _FutureNodes(nn.Module):
    """Expands a video's feature into Z future nodes, `[B, 1, C] -> [B, Z, C]`.

    Each has a learned embedding. Without those, all but the outermost would give equal outputs.
    """

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.steps = nn.Parameter(torch.randn(count, width) / 2)
        self.layers = nn.ModuleList(GatedConv(width, 2) for _ in range(2))

    def forward(self, rows: Tensor) -> Tensor:
        x = rows + self.steps
        for layer in self.layers:
            x = layer(Nodes.regular(x, x.new_ones(x.shape[:2], dtype=torch.bool), 1.0)).relu()
        return x


class Order(Task):
    """Edge task: whether two clips are shown in their true order. Their times are hidden."""

    @property
    def sizes(self) -> list[int]:
        return [2]

    def new_head(self) -> nn.Module:
        return nn.Sequential(nn.Flatten(2), self._classifier(2 * self.config.width))

    def samples(self, x: Tensor, video: Video) -> list[Sample]:
        shuffled = [video.actions[index] for index in torch.randperm(len(video.actions))]
        return [
            paired(self, x, one, other)
            | {"targets": torch.tensor([[int(one.start < other.start)]])}
            for one, other in zip(shuffled, shuffled[1:] + shuffled[:1], strict=True)
            if one.start != other.start
        ]

    def align(self, levels: list[Nodes], batch: Sample) -> Tensor:
        return span_mean(levels[0], batch["spans"])[:, None]


def paired(task: Task, x: Tensor, one: Segment, other: Segment) -> Sample:
    """A sample for the order task: the first nodes of two spans, concatenated."""
    clips = [x[task.between(x, s.start, s.end)][: WINDOW // 2] for s in (one, other)]
    seam, end = len(clips[0]), len(clips[0]) + len(clips[1])
    bounds = torch.tensor([[0, seam], [seam, end]]) * task.config.node_seconds
    return {"x": torch.cat(clips), "spans": bounds}
