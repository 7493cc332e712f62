"""A bottleneck adapter that a view may own, for a domain gap too wide for tokens alone.

Before each layer, a clip's tokens `x` become `x + up(gelu(down(layer_norm(x))))`, with its view's
`down` and `up`. Like prompts, these are chosen per clip and passed down with the tokens.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts._utils.errors import InputError

MAX_RANK = 1024

Matrices = list[tuple[Tensor, Tensor]]
"""For each layer, `down: [B, D + 1, rank]` and `up: [B, rank + 1, D]` for `B` clips."""


class Bottleneck(nn.Module):
    """For each layer, `down: [D + 1, rank]` and `up: [rank + 1, D]`, whose last rows are biases.

    It starts as no change. `widths` are those of the layers' inputs: `model.host.widths`.
    """

    def __init__(self, widths: Sequence[int], rank: int) -> None:
        super().__init__()
        if not widths:
            raise InputError("A bottleneck adapter needs a known host. This model runs whole.")
        if not 1 <= rank <= MAX_RANK:
            raise InputError(f"A bottleneck adapter's rank must be 1 to {MAX_RANK}, not {rank}.")
        self.rank = rank
        self.down = nn.ParameterList(
            torch.randn(width + 1, rank) * (3 * (width + 1)) ** -0.5 for width in widths
        )
        self.up = nn.ParameterList(torch.zeros(rank + 1, width) for width in widths)


def new_bottleneck(widths: Sequence[int], rank: int | None) -> Bottleneck:
    """With no `rank`, it has 48, or the most that keeps it under 1 MB."""
    return Bottleneck(widths, rank or max(1, min(48, 950_000 // (8 * sum(widths)) - 1)))


def choose_matrices(bottlenecks: Sequence[Bottleneck], slots: Tensor) -> Matrices:
    """`slots: [B]` index `bottlenecks`, all of one rank. One past the last is no change."""

    def chosen(matrices: Iterable[Iterable[Tensor]]) -> list[Tensor]:
        tables = [torch.stack(layer) for layer in zip(*matrices, strict=True)]
        return [F.pad(table, (0, 0, 0, 0, 0, 1)).index_select(0, slots) for table in tables]

    down, up = chosen([b.down for b in bottlenecks]), chosen([b.up for b in bottlenecks])
    return list(zip(down, up, strict=True))


def apply_bottleneck(tokens: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """Change `tokens: [B, N, D]` with one pair for each clip, or one for all."""
    down, up = down.to(tokens.dtype), up.to(tokens.dtype)
    hidden = F.gelu(F.layer_norm(tokens, tokens.shape[-1:]) @ down[:, :-1] + down[:, -1:])
    return tokens + (hidden @ up[:, :-1] + up[:, -1:])
