"""The two graph convolutions, and the small stacks that every system is built from."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from pov_prompts.temporal.graph import Nodes, band_mean, windows

SLOPE = 0.2


def mlp(size: int, hidden: int, outputs: int, depth: int = 1, dropout: float = 0.0) -> nn.Module:
    """`depth` times Linear, LayerNorm, ReLU and dropout, and then a Linear."""
    layers: list[nn.Module] = []
    for _ in range(depth):
        layers += [nn.Linear(size, hidden), nn.LayerNorm(hidden), nn.ReLU(), nn.Dropout(dropout)]
        size = hidden
    return nn.Sequential(*layers, nn.Linear(size, outputs))


class SageConv(nn.Module):
    """GraphSAGE: a node's own features plus the mean of its neighbours', blind to their order."""

    def __init__(self, width: int, reach: int) -> None:
        super().__init__()
        self.reach = reach
        self.root = nn.Linear(width, width)
        self.project = nn.Linear(width, width)
        self.mix = nn.Linear(width, width, bias=False)

    def forward(self, nodes: Nodes, edges: Tensor | None = None) -> Tensor:
        """`edges: [B, T, T]`, if given, is the adjacency matrix to use in place of `reach`."""
        messages = nodes.with_x(self.project(nodes.x).relu())
        if edges is None:
            heard = band_mean(messages, self.reach)
        else:
            heard = edges.to(messages.x.dtype) @ messages.filled()
            heard = heard / edges.sum(2, keepdim=True).clamp(min=1)
        return self.root(nodes.x) + self.mix(heard)


class GatedConv(nn.Module):
    """Hier-EgoPack's convolution: each message is gated by the signed time to its sender.

    On a regular grid the gate is worked out once for each offset, and otherwise for each edge.
    """

    def __init__(self, width: int, reach: int) -> None:
        super().__init__()
        self.reach = reach
        self.root = nn.Linear(width, width)
        self.project = nn.Linear(width, width)
        self.gate = nn.Sequential(
            nn.Linear(1, 256), nn.LeakyReLU(), nn.Linear(256, width), nn.Tanh()
        )
        nn.init.eye_(self.project.weight)
        nn.init.zeros_(self.project.bias)
        nn.init.zeros_(self.root.bias)

    def forward(self, nodes: Nodes) -> Tensor:
        if nodes.spacing is None:
            times = nodes.times.where(nodes.mask, 0)
            gaps = (windows(times, self.reach) - times[..., None]).to(nodes.x.dtype)
        else:
            gaps = torch.arange(-self.reach, self.reach + 1).to(nodes.x) * nodes.spacing
        gate = gaps.sign()[..., None] * self.gate(gaps.abs()[..., None])
        messages = nodes.with_x(leaky_relu(self.project(nodes.x), SLOPE))
        return self.root(nodes.x) + band_mean(messages, self.reach, gate.mT)


CONVOLUTIONS = {"gated": GatedConv, "sage": SageConv}


class Stage(nn.Module):
    """Dropout, `depth` convolutions with leaky ReLUs between, LayerNorm and a leaky ReLU."""

    def __init__(
        self, convolution: str, width: int, reach: int, depth: int, dropout: float
    ) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.ModuleList(CONVOLUTIONS[convolution](width, reach) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, nodes: Nodes) -> Tensor:
        x = self.dropout(nodes.x)
        for index, layer in enumerate(self.layers):
            x = layer(nodes.with_x(leaky_relu(x, SLOPE) if index else x))
        return leaky_relu(self.norm(x), SLOPE)
