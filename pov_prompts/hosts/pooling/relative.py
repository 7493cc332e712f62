"""MViTv2's relative positions, as extra columns of the queries and keys.

The bias between a query and a key is a sum over the axes of `q · table[offset along that axis]`.
Give the query a column for each key coordinate of each axis, holding that product, and give the key
a one in the columns of its own coordinates. Their dot product then includes the bias, and no
`[queries, keys]` tensor is needed, so fused attention kernels apply.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

Grid = tuple[int, ...]
Offsets = Callable[[int, int], Tensor]


@dataclass
class RelativePositions:
    """A layer's tables, and how its host reads them.

    Attributes:
        tables: One `[rows, head width]` for each axis of the grid.
        offsets: From the numbers of queries and keys along an axis to `[queries, keys]` rows.
            Hosts round differently where the ratio of the two is not exact, so each has its own.
        stretch: Whether a table of another length is interpolated to fit the grid.
    """

    tables: tuple[Tensor, ...]
    offsets: Offsets
    stretch: bool


def _layout(
    q_grid: Grid, k_grid: Grid, num_prefix: int, offsets: Offsets, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Each query's rows in the stacked tables, `[Nq, M]`, and each key's columns, `[Nk, M]`.

    Row 0 of the stack is zero; tokens with no position read that, and have no key column.
    """
    with torch.inference_mode(False):
        q_at = torch.meshgrid([torch.arange(n) for n in q_grid], indexing="ij")
        k_at = torch.meshgrid([torch.arange(n) for n in k_grid], indexing="ij")
        rows, columns, first = [], [], 1
        for axis, (queries, keys) in enumerate(zip(q_grid, k_grid, strict=True)):
            rows.append(first + offsets(queries, keys)[q_at[axis].flatten()])
            columns.append(k_at[axis].reshape(-1, 1) == torch.arange(keys))
            first += 2 * max(queries, keys) - 1
        front = (0, 0, num_prefix, 0)
        return (
            F.pad(torch.cat(rows, 1), front).to(device),
            F.pad(torch.cat(columns, 1).float(), front).to(device),
        )


_cached_layout = lru_cache(maxsize=128)(_layout)


def with_positions(
    q: Tensor, k: Tensor, q_grid: Grid, k_grid: Grid, num_prefix: int, positions: RelativePositions
) -> tuple[Tensor, Tensor]:
    """Widen `q` and `k`: `[B, N, heads, d] -> [B, heads, N, d + M]`.

    The first `num_prefix` tokens of each have no position.
    """
    tables = []
    for table, queries, keys in zip(positions.tables, q_grid, k_grid, strict=True):
        length = 2 * max(queries, keys) - 1
        if positions.stretch and table.shape[0] != length:
            table = F.interpolate(table.T[None], size=length, mode="linear")[0].T
        tables.append(table.narrow(0, 0, length))
    layout = _layout if torch.compiler.is_compiling() else _cached_layout
    rows, columns = layout(q_grid, k_grid, num_prefix, positions.offsets, q.device)
    products = F.linear(q, F.pad(torch.cat(tables), (0, 0, 1, 0)))
    q, k, products = (x.transpose(1, 2) for x in (q, k, products))
    bias = products.gather(3, rows.expand(*q.shape[:3], -1))
    ones = columns.to(k.dtype).expand(*k.shape[:3], -1)
    return torch.cat([q.to(bias.dtype), bias], 3), torch.cat([k, ones], 3)
