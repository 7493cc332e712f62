"""EgoPack's backpack: a new task draws on the prototypes of tasks that were learned before.

A prototype is the mean feature of one action, as one of those earlier (support) tasks sees it.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, normalize

from pov_prompts.temporal.config import Config
from pov_prompts.temporal.graph import Nodes
from pov_prompts.temporal.layers import SLOPE, mlp
from pov_prompts.temporal.tasks.classification import Activity, Task
from pov_prompts.temporal.tasks.samples import Sample


@torch.no_grad()
def nearest(queries: Tensor, prototypes: Tensor, count: int) -> Tensor:
    """The indices `[..., count]` of the `prototypes: [P, C]` nearest each query by cosine."""
    cosines = queries @ normalize(prototypes, dim=1).T
    return cosines.topk(min(count, len(prototypes))).indices


class MaxInteraction(nn.Module):
    """EgoPack: three residual layers, each of which max-pools the four nearest prototypes."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(mlp(2 * width, width, width) for _ in range(3))

    def forward(self, queries: Tensor, prototypes: Tensor) -> Tensor:
        for layer in self.layers:
            found = prototypes[nearest(queries, prototypes, 4)].amax(-2)
            queries = queries + layer(torch.cat([queries, found], -1))
        return queries


class MeanInteraction(nn.Module):
    """Hier-EgoPack: two graph layers over the mean of eight prototypes, with no residual."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = min(width, 256)
        self.root1, self.mix1 = nn.Linear(width, hidden), nn.Linear(width, hidden, bias=False)
        self.root2, self.mix2 = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden, bias=False)
        self.out = nn.Linear(hidden, width)

    def forward(self, queries: Tensor, prototypes: Tensor) -> Tensor:
        index = nearest(queries, prototypes, 8)
        hidden = leaky_relu(self.root1(queries) + self.mix1(prototypes[index].mean(-2)), SLOPE)
        found = leaky_relu(self.root1(prototypes), SLOPE)[index].mean(-2)
        return self.out(self.root2(hidden) + self.mix2(found))


class Backpack(nn.Module):
    """Refines a new task's features with each support task's neck (an MLP) and prototypes.

    `prototypes: [tasks, P, C]` are frozen.
    """

    prototypes: Tensor

    def __init__(self, config: Config, task: Task) -> None:
        super().__init__()
        width, self.flat = config.width, config.system == "egopack"
        count = len(config.support)
        self.register_buffer("prototypes", torch.zeros(count, config.support_prototypes, width))
        self.necks = nn.ModuleList(mlp(width, width, width) for _ in range(count))
        self.necks.requires_grad_(not self.flat)
        interaction = MaxInteraction if self.flat else MeanInteraction
        self.interactions = nn.ModuleList(interaction(width) for _ in range(count))
        voting = self.flat or config.fusion == "logits"
        self.heads = nn.ModuleList(task.new_head() for _ in range(count if voting else 0))

    def forward(self, task: Task, rows: Tensor, levels: list[Nodes], batch: Sample) -> Tensor:
        """The new task's output, from its own features (`rows`) and the backbone's `levels`."""
        refined = []
        for neck, interact, prototypes in zip(
            self.necks, self.interactions, self.prototypes, strict=True
        ):
            queries = [nodes.with_x(neck(nodes.x.detach())) for nodes in levels]
            if self.flat:
                queries = [nodes.with_x(interact(nodes.x, prototypes)) for nodes in queries]
                refined.append(task.align(queries, batch))
            else:
                refined.append(interact(task.align(queries, batch), prototypes))
        if self.heads:
            votes = zip([task.head, *self.heads], [rows, *refined], strict=True)
            outputs = torch.stack([task.score(head, x, levels) for head, x in votes])
            summed = self.flat and not (isinstance(task, Activity) or task.all_levels)
            return outputs.sum(0) if summed else outputs.mean(0)
        if task.all_levels:
            rows = torch.stack([rows, *map(task.neck, refined)]).mean(0)
        else:
            rows = rows + task.support_weight * torch.stack(refined).mean(0)
        return task.score(task.head, rows, levels)
