"""Operations on temporal graphs, in which each node is linked to its neighbours in time.

Axes: B videos, T nodes, C channels, Q queries. A node's output never depends on padding or on the
other videos of its batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

MOST_PAIRS = 2**22


@dataclass(frozen=True)
class Nodes:
    """A batch of videos, each padded at its end.

    Attributes:
        x: Features, `[B, T, C]`.
        mask: True at real nodes, `[B, T]`.
        times: Each node's time in seconds, increasing, `[B, T]`.
        spacing: The seconds between nodes, or None if they are uneven.
        threads: The functional thread of each node, `[B, T]`, where HiERO has found them.
    """

    x: Tensor
    mask: Tensor
    times: Tensor
    spacing: float | None = None
    threads: Tensor | None = None

    @classmethod
    def regular(cls, x: Tensor, mask: Tensor, spacing: float) -> Nodes:
        times = (torch.arange(x.shape[1], device=x.device) + 0.5) * spacing
        return cls(x, mask, times.expand_as(mask), spacing)

    def with_x(self, x: Tensor) -> Nodes:
        return replace(self, x=x)

    def filled(self, value: float = 0.0) -> Tensor:
        """The features, with `value` in the padding."""
        return self.x.where(self.mask[..., None], value)

    def mean(self) -> Tensor:
        return self.filled().sum(1) / self.mask.sum(1, keepdim=True)

    def max(self) -> Tensor:
        return self.filled(-math.inf).amax(1)


def windows(values: Tensor, reach: int) -> Tensor:
    """Each node's window of neighbours: `[B, T, ...] -> [B, T, ..., 2 * reach + 1]`."""
    padding = (0, 0) * (values.ndim - 2) + (reach, reach)
    return functional.pad(values, padding).unfold(1, 2 * reach + 1, 1)


def _filter(x: Tensor, weights: Tensor) -> Tensor:
    """A depthwise convolution of `x: [B, T, C]` over time, with `weights: [C, 2w + 1]`."""
    padding = (0, weights.shape[1] // 2)
    image, kernel = x[:, None].permute(0, 3, 1, 2), weights[:, None, None]
    kernel = kernel.contiguous()  # Before torch 2.14, MPS misreads non-contiguous kernels.
    return functional.conv2d(image, kernel, padding=padding, groups=x.shape[2])[:, :, 0].mT


def band_mean(
    nodes: Nodes, reach: int, gate: Tensor | None = None, *, with_self: bool = False
) -> Tensor:
    """The mean over the real nodes within `reach` places of each node; zero if there are none.

    `gate` weights the neighbours: `[C, 2 * reach + 1]` by offset, or `[B, T, C, ...]` by edge.
    """
    linked = nodes.x.new_ones(2 * reach + 1)
    linked[reach] = with_self
    count = (windows(nodes.mask, reach) * linked).sum(2, keepdim=True).clamp(min=1)
    weights = linked.expand(nodes.x.shape[2], -1) if gate is None else gate * linked
    if weights.ndim == 2:
        return _filter(nodes.filled(), weights) / count
    return (windows(nodes.filled(), reach) * weights).sum(3) / count


def smooth(x: Tensor, sigma: float) -> Tensor:
    """Blur `x: [T, C]` with a Gaussian of `sigma` rows, renormalised so the ends do not fade."""
    reach = min(math.ceil(3 * sigma), len(x))
    kernel = (torch.arange(-reach, reach + 1).to(x) / sigma).square().div(-2).exp()
    total = _filter(x.new_ones(1, len(x), 1), kernel[None])
    return _filter(x[None], kernel.expand(x.shape[1], -1)).div_(total)[0]


def pool(nodes: Nodes, how: str = "mean") -> Nodes:
    """Halve the nodes by mean or max pooling, with a kernel of 3 and a stride of 2."""
    if how == "max":
        x = functional.max_pool1d(nodes.filled(-math.inf).mT, 3, 2, padding=1).mT
    else:
        x = band_mean(nodes, 1, with_self=True)[:, ::2]
    mask, spacing = nodes.mask[:, ::2], nodes.spacing and 2 * nodes.spacing
    return Nodes(x.where(mask[..., None], 0), mask, nodes.times[:, ::2], spacing)


def gather(x: Tensor, index: Tensor) -> Tensor:
    """Pick nodes of each video: `x: [B, T, C]`, `index: [B, Q] -> [B, Q, C]`."""
    return x.gather(1, index[..., None].expand(-1, -1, x.shape[2]))


def interpolate(nodes: Nodes, times: Tensor, count: int = 2) -> Tensor:
    """Features at `times: [B, Q]`, from the `count` nearest nodes with weights 1 / distance²."""
    known = nodes.times.where(nodes.mask, math.inf).contiguous()
    offsets = torch.arange(-count, count, device=times.device)
    near = torch.searchsorted(known, times.contiguous())[..., None] + offsets
    inside = near.clamp(0, known.shape[1] - 1)
    gaps = (known.gather(1, inside.flatten(1)).view_as(near) - times[..., None]).abs()
    gaps, order = gaps.where(inside == near, math.inf).sort(dim=2, stable=True)
    weights = functional.normalize(gaps[..., :count].clamp(min=1e-8) ** -2, p=1, dim=2, eps=1e-30)
    picked = gather(nodes.filled(), inside.gather(2, order[..., :count]).flatten(1))
    return (picked.unflatten(1, (-1, count)) * weights[..., None]).sum(2)


def span_mean(nodes: Nodes, spans: Tensor) -> Tensor:
    """The mean node of each closed span, or else the nearest: `[B, Q, 2] -> [B, Q, C]`."""
    times = nodes.times.where(nodes.mask, math.inf).contiguous()
    if spans.shape[1] * times.shape[1] <= MOST_PAIRS:
        return _span_mean(nodes.filled(), times, spans)
    x, means = nodes.filled(), []
    for some in spans.split(64, dim=1):  # Spans that follow each other need only the nodes nearby.
        places = torch.searchsorted(times, some.flatten(1).contiguous())
        near = slice(max(int(places.min()) - 1, 0), int(places.max()) + 1)
        means.append(_span_mean(x[:, near], times[:, near], some))
    return torch.cat(means, 1)


def _span_mean(x: Tensor, times: Tensor, spans: Tensor) -> Tensor:
    (start, end), times = spans.split(1, dim=2), times[:, None]
    inside = (start <= times) & (times <= end)
    inside.scatter_(2, (times - (start + end) / 2).abs().argmin(2, keepdim=True), True)
    return inside.to(x.dtype) @ x / inside.sum(2, keepdim=True)


def along_threads(
    layer: Callable[[Nodes], Tensor], nodes: Nodes, threads: Tensor, reach: int
) -> Tensor:
    """Run `layer` on each thread (cluster of nodes) as if it were a video of its own.

    Within a thread, a node's rank serves as its time. The threads are concatenated with `reach`
    masked nodes between them, so that no message passes from one to another.
    """
    last = int(threads.max())
    threads = threads.where(nodes.mask, last)
    place = threads.argsort(dim=1, stable=True).argsort(dim=1) + reach * threads
    size = (len(place), place.shape[1] + reach * last)
    index = place[..., None].expand_as(nodes.x)
    x = nodes.x.new_zeros(*size, nodes.x.shape[2]).scatter(1, index, nodes.x)
    mask = nodes.mask.new_zeros(size).scatter(1, place, nodes.mask)
    return gather(layer(Nodes.regular(x, mask, 1.0)), place)
