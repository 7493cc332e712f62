"""The pooling-attention block of every MViT, extended to take prompts, which are not pooled.

Tokens are `[B, num_prefix + grid, D]`: first the prompts, then any class token, then the grid.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts.hosts.pooling.relative import Grid, RelativePositions, with_positions
from pov_prompts.kernels import machine
from pov_prompts.kernels.cpu import plain_attention, prefers_plain_attention
from pov_prompts.kernels.depthwise import depthwise_conv
from pov_prompts.kernels.recompute import max_pool, recomputed

Layer = Callable[[Tensor], Tensor]


@dataclass
class PoolingBlock:
    """A host's own modules, under common names.

    Attributes:
        qkv: One fused projection, or three.
        pools, pool_norms: For the queries, keys and values; None where there is none.
        residual: Whether pooled queries are added to the attention's output.
        widen_attention, widen_mlp: The projection on the shortcut of either half, if any.
    """

    num_heads: int
    norm1: Layer
    qkv: Sequence[Layer]
    pools: Sequence[Any]
    pool_norms: Sequence[Layer | None]
    project: Sequence[Layer]
    skip_pool: Any
    norm2: Layer
    mlp: Layer
    drop_paths: tuple[Layer, Layer]
    widen_attention: Layer | None = None
    widen_mlp: Layer | None = None
    positions: RelativePositions | None = None
    pool_first: bool = False
    residual: bool = False
    residual_skips_class: bool = False

    @property
    def trains_grid_queries(self) -> bool:
        """Whether gradients are wanted for weights that only the grid's queries use."""
        pooling = [] if self.pools[0] is None else list(self.pools[0].parameters())
        tables = () if self.positions is None else self.positions.tables
        return torch.is_grad_enabled() and any(p.requires_grad for p in (*pooling, *tables))


def _is_plain(pool: Any, *types: type) -> bool:
    return type(pool) in types and not (pool._forward_hooks or pool._forward_pre_hooks)


def _pool(x: Tensor, pool: Any, grid: Grid, num_prefix: int) -> tuple[Tensor, Grid]:
    """Pool the grid tokens of `x: [B, N, heads, d]`, keeping channels last on the CPU."""
    if pool is None:
        return x, grid
    batch, count, heads, width = x.shape
    front, cells = x.split([num_prefix, count - num_prefix], 1)
    if not machine.tuned_for(x):  # PyTorch's depthwise CUDA kernel only takes channels first.
        pooled = pool(cells.permute(0, 2, 3, 1).contiguous().view(batch * heads, width, *grid))
        cells = pooled.reshape(batch, heads, width, -1).permute(0, 3, 1, 2)
    elif _is_plain(pool, nn.Conv2d, nn.Conv3d) and pool.groups == width and pool.bias is None:
        cells = cells.contiguous().view(batch, *grid, heads * width).movedim(-1, 1)
        weight = pool.weight.repeat(heads, *[1] * (len(grid) + 1))
        pooled = depthwise_conv(cells, weight, pool.stride, pool.padding)
        cells = pooled.movedim(1, -1).reshape(batch, -1, heads, width)
    else:
        cells = cells.transpose(1, 2).contiguous().view(batch * heads, *grid, width)
        cells = cells.movedim(-1, 1)
        pooled = (
            max_pool(cells, pool) if _is_plain(pool, nn.MaxPool2d, nn.MaxPool3d) else pool(cells)
        )
        cells = pooled.movedim(1, -1).reshape(batch, heads, -1, width).transpose(1, 2)
    return torch.cat([front, cells], 1), tuple(pooled.shape[2:])


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Unscaled attention over `[B, heads, N, d]`, where `q` and `k` may be wider than `v`."""
    if prefers_plain_attention(q, k):
        return plain_attention(q, k, v)
    # Fused kernels want one width for all three, and on GPUs a multiple of eight.
    width = v.shape[-1]
    common = q.shape[-1] if q.is_cpu else -(-q.shape[-1] // 8) * 8
    q, k, v = (
        x if x.shape[-1] == common else F.pad(x, (0, common - x.shape[-1])) for x in (q, k, v)
    )
    return F.scaled_dot_product_attention(q, k, v, scale=1.0)[..., :width]


def _mix(
    block: PoolingBlock,
    grids: Sequence[Grid] | None,
    num_prompts: int,
    num_prefix: int,
    *qkv: Tensor,
) -> Tensor:
    """From pooled queries, keys and values, `[B, N, heads, d]`, to the heads' joined output."""
    parts = []
    for role, (part, norm) in enumerate(zip(qkv, block.pool_norms, strict=True)):
        if norm is not None:
            part = norm(part)
        if block.pool_first:
            part = block.qkv[role](part.flatten(2)).unflatten(-1, (block.num_heads, -1))
        parts.append(part)
    q, k, v = parts
    k = k * q.shape[-1] ** -0.5
    if block.positions is None or grids is None:
        wide_q, wide_k = q.transpose(1, 2), k.transpose(1, 2)
    else:
        wide_q, wide_k = with_positions(q, k, grids[0], grids[1], num_prefix, block.positions)
    attended = _attend(wide_q, wide_k, v.transpose(1, 2)).transpose(1, 2)
    if not block.residual:
        return attended.flatten(2)
    mixed = q + attended
    if block.residual_skips_class:
        mixed[:, num_prompts:num_prefix] = attended[:, num_prompts:num_prefix]
    return mixed.flatten(2)


def run_pooling_block(
    block: PoolingBlock,
    x: Tensor,
    grid: Grid,
    num_prompts: int,
    num_prefix: int,
    *,
    prefix_only: bool,
    recompute: bool,
) -> tuple[Tensor, Grid]:
    """Run a block on `x: [B, num_prefix + grid, D]`, and give its output and the new grid.

    With `prefix_only`, the output leaves out the grid tokens, and the work that they would need.
    With `recompute`, the backward pass repeats the attention in place of keeping its tensors.
    """
    normed = block.norm1(x)
    if block.pool_first:
        inputs = [normed] * 3
    elif len(block.qkv) == 1:
        inputs = list(block.qkv[0](normed).chunk(3, -1))
    else:
        inputs = [project(normed) for project in block.qkv]

    qkv, grids = [], []
    for role, part in enumerate(inputs):
        part, part_grid = part.unflatten(-1, (block.num_heads, -1)), grid
        if role == 0 and prefix_only:
            part = part[:, :num_prefix]
        else:
            part, part_grid = _pool(part, block.pools[role], grid, num_prefix)
        qkv.append(part)
        grids.append(part_grid)

    mix = partial(_mix, block, None if prefix_only else grids, num_prompts, num_prefix)
    # Copies, since a view of the fused projection would keep all of it.
    attended = recomputed(mix, *(part.contiguous() for part in qkv)) if recompute else mix(*qkv)
    for layer in block.project:
        attended = layer(attended)

    if prefix_only:
        x, normed = x[:, :num_prefix], normed[:, :num_prefix]
    if block.widen_attention is not None:
        x = block.widen_attention(normed)
    if not prefix_only:
        x = _pool(x[:, :, None], block.skip_pool, grid, num_prefix)[0][:, :, 0]
    x = x + block.drop_paths[0](attended)

    normed = block.norm2(x)
    if block.widen_mlp is not None:
        x = block.widen_mlp(normed)
    return x + block.drop_paths[1](block.mlp(normed)), grids[0]
