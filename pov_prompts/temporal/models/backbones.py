"""The backbones of EgoPack, Hier-EgoPack and HiERO. Each returns its levels, finest first."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, pad

from pov_prompts.temporal.clustering import spectral
from pov_prompts.temporal.config import Config
from pov_prompts.temporal.graph import Nodes, along_threads, interpolate, pool
from pov_prompts.temporal.layers import SLOPE, SageConv, Stage, mlp

THREAD_POINTS = 32


def _stages(config: Config, count: int) -> nn.ModuleList:
    shape = (config.convolution, config.width, config.reach, config.depth, config.dropout)
    return nn.ModuleList(Stage(*shape) for _ in range(count))


def _merged(fine: Nodes, coarse: Nodes) -> Nodes:
    return fine.with_x(fine.x + interpolate(coarse, fine.times))


class EgoPack(nn.Module):
    """GraphSAGE layers over nodes with sinusoidal position encodings."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.reach = config.width, config.reach
        self.embed = mlp(config.input_size * config.clips_per_node, width, width, 2, config.dropout)
        self.layers = nn.ModuleList(SageConv(width, self.reach) for _ in range(config.depth))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(config.depth))
        self.out = nn.Linear(width, width)

    def forward(self, nodes: Nodes, future: int = 0) -> list[Nodes]:
        """`future` appends that many nodes to each video, to predict its next actions from."""
        nodes, edges = nodes.with_x(self.embed(nodes.x)), None
        if future:
            nodes, edges = with_future(nodes, future, self.reach)
        _, length, width = nodes.x.shape
        frequencies = torch.logspace(0, -4, (width + 1) // 2)
        angles = torch.arange(length)[:, None] * frequencies
        h = nodes.x + torch.cat([angles.sin(), angles.cos()], 1)[:, :width].to(nodes.x)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            h = leaky_relu(norm(layer(nodes.with_x(h), edges)), SLOPE)
        return [nodes.with_x(nodes.x + self.out(h))]


def with_future(nodes: Nodes, count: int, reach: int) -> tuple[Nodes, Tensor]:
    """Append `count` copies of each video's mean node. Also returns the edges, `[B, T, T]`.

    A future node is linked to its neighbours and also to the last `reach` observed nodes.
    """
    index = torch.arange(nodes.x.shape[1] + count, device=nodes.x.device)
    seen = nodes.mask.sum(1, keepdim=True)
    observed, mask = index < seen, index < seen + count
    x = pad(nodes.x, (0, 0, 0, count)).where(observed[..., None], nodes.mean()[:, None])
    gap = (index[:, None] - index).abs()
    recent = observed & (index >= seen - reach)
    edges = ((gap > 0) & (gap <= reach)) | (~observed[..., None] & recent[:, None])
    return Nodes.regular(x, mask, nodes.spacing or 1.0), edges & mask[:, None]


class HierEgoPack(nn.Module):
    """A pyramid of stages, each over half as many nodes as the one before."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.pooling, self.top_down = config.pooling, config.top_down
        self.embed = nn.Linear(config.input_size * config.clips_per_node, config.width)
        self.stages = _stages(config, config.levels)

    def forward(self, nodes: Nodes) -> list[Nodes]:
        levels: list[Nodes] = []
        for stage in self.stages:
            u = pool(levels[-1], self.pooling) if levels else nodes.with_x(self.embed(nodes.x))
            levels.append(u.with_x(u.x + stage(u)))
        for level in reversed(range(len(levels) - 1) if self.top_down else ()):
            levels[level] = _merged(levels[level], levels[level + 1])
        return levels


class HiERO(nn.Module):
    """An encoder that pools over time, and a decoder that passes messages within threads.

    A functional thread is a cluster of nodes with similar features, wherever they are in the video.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.pooling, self.reach, self.num_threads = config.pooling, config.reach, config.threads
        self.embed = nn.Linear(config.input_size * config.clips_per_node, config.width)
        self.encoder = _stages(config, config.levels - 1)
        self.decoder = _stages(config, config.levels - 1)

    def forward(self, nodes: Nodes, threads: bool = False) -> list[Nodes]:
        """Nodes are clustered into threads in training, or if `threads` is set."""
        levels = [nodes.with_x(self.embed(nodes.x))]
        for stage in self.encoder:
            u = pool(levels[-1], self.pooling)
            levels.append(u.with_x(u.x + stage(u)))
        for level in reversed(range(len(self.decoder))):
            v, stage = _merged(levels[level], levels[level + 1]), self.decoder[level]
            if level == 0:
                levels[level] = v.with_x(stage(v))
            else:
                found = find_threads(v, self.num_threads if threads or self.training else 1)
                x = along_threads(stage, v, found, self.reach)
                levels[level] = replace(v, x=x, threads=found)
        return levels


@torch.no_grad()
def find_threads(nodes: Nodes, count: int) -> Tensor:
    """Each node's thread, `[B, T]`, by HiERO's "cut and match".

    Evenly spaced points of a video are clustered spectrally, and each node takes the cluster of the
    point that is nearest in time.
    """
    threads = torch.zeros_like(nodes.mask, dtype=torch.long)
    if count == 1:
        return threads
    lengths = nodes.mask.sum(1, keepdim=True)
    first, last = nodes.times[:, :1], nodes.times.gather(1, lengths - 1)
    times = first + (last - first) * torch.linspace(0, 1, THREAD_POINTS).to(first)
    points = interpolate(nodes, times, 3).cpu()
    nearest = (nodes.times[..., None] - times[:, None]).abs().argmin(2)
    for video in (lengths[:, 0] >= count).nonzero()[:, 0].tolist():
        threads[video] = spectral(points[video], count, 0.05).to(threads.device)[nearest[video]]
    return threads


BACKBONES = {"egopack": EgoPack, "hier-egopack": HierEgoPack, "hiero": HiERO}
