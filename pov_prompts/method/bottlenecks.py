"""Bottleneck adapters that a view may own, for a domain gap too wide for tokens alone.

Before each layer, a clip's tokens `x` become `x + up(gelu(down(layer_norm(x))))`, with its view's
`down` and `up`. Like prompts, these are chosen per clip and passed down with the tokens.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Bottlenecks(nn.Module):
    """For each layer, `down: [U, D + 1, rank]` and `up: [U, rank + 1, D]`; last rows are biases.

    Attributes:
        owners: The `U` views that have a bottleneck adapter.
    """

    def __init__(self, widths: Sequence[int], rank: int) -> None:
        super().__init__()
        self.owners: list[str] = []
        self.rank = rank
        self.down = nn.ParameterList(torch.zeros(0, width + 1, rank) for width in widths)
        self.up = nn.ParameterList(torch.zeros(0, rank + 1, width) for width in widths)

    def forward(self, slots: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's pair for `slots: [B]`, indices of `owners`. Slot `U` changes nothing."""

        def chosen(table: Tensor) -> Tensor:
            return F.pad(table, (0, 0, 0, 0, 0, 1)).index_select(0, slots)

        return [(chosen(down), chosen(up)) for down, up in zip(self.down, self.up, strict=True)]

    def add(self, owner: str) -> None:
        """Give a view a bottleneck adapter that starts as no change."""
        for index, (down, up) in enumerate(zip(self.down, self.up, strict=True)):
            drawn = torch.randn(1, *down.shape[1:]) * (3 * down.shape[1]) ** -0.5
            self.down[index] = nn.Parameter(torch.cat([down.data, drawn.to(down)]))
            self.up[index] = nn.Parameter(F.pad(up.data, (0, 0, 0, 0, 0, 1)))
        self.owners.append(owner)

    def drop(self, owner: str) -> None:
        kept = [slot for slot, name in enumerate(self.owners) if name != owner]
        for tables in (self.down, self.up):
            for index, table in enumerate(tables):
                tables[index] = nn.Parameter(table.data[kept], table.requires_grad)
        self.owners.remove(owner)


def apply_bottleneck(tokens: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """Change `tokens: [B, N, D]` with one pair for each clip, or one for all."""
    down, up = down.to(tokens.dtype), up.to(tokens.dtype)
    hidden = F.gelu(F.layer_norm(tokens, tokens.shape[-1:]) @ down[:, :-1] + down[:, -1:])
    return tokens + (hidden @ up[:, :-1] + up[:, -1:])
