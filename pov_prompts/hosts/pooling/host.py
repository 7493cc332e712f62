"""What all MViT hosts have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.hosts.base import Host
from pov_prompts.hosts.pooling.block import PoolingBlock, run_pooling_block
from pov_prompts.hosts.pooling.relative import Grid
from pov_prompts.kernels.cpu import cpu_pieces


def grid_after(conv: Any, size: Sequence[int]) -> Grid:
    """The grid of tokens that a patch convolution makes of an input of `size`."""
    axes = zip(size, conv.padding, conv.kernel_size, conv.stride, strict=True)
    grid = tuple((n + 2 * padding - kernel) // stride + 1 for n, padding, kernel, stride in axes)
    if min(grid) < 1:
        raise InputError(
            f"{tuple(size)} is smaller than one patch of this model, {conv.kernel_size}."
        )
    return grid


class MViTHost(Host):
    """Runs the shared pooling-attention step, with the grid of tokens as the context."""

    @property
    @abstractmethod
    def stem(self) -> Any:
        """The patch convolution."""

    @property
    @abstractmethod
    def grid(self) -> Grid:
        """The grid of tokens that the model was built for."""

    @property
    @abstractmethod
    def has_class_token(self) -> bool: ...

    @property
    @abstractmethod
    def reads_class_token_only(self) -> bool: ...

    @abstractmethod
    def parts(self, block: Any) -> PoolingBlock: ...

    @property
    def num_prefix_tokens(self) -> int:
        return int(self.has_class_token)

    @property
    def input_shape(self) -> tuple[int, ...]:
        stem = self.stem
        axes = zip(self.grid, stem.padding, stem.kernel_size, stem.stride, strict=True)
        # The usual size, unless the convolution's padding needs another to give this grid.
        size = [
            min(max(n * s, (n - 1) * s + k - 2 * p), n * s + k - 2 * p - 1) for n, p, k, s in axes
        ]
        return (stem.in_channels, *size)

    def accepts(self, shape: Sequence[int]) -> bool:
        return shape[0] == self.stem.in_channels and grid_after(self.stem, shape[1:]) == self.grid

    def width(self, index: int) -> int:
        return self.blocks[index].norm1.normalized_shape[0]

    def stage_starts(self) -> list[int]:
        pools = [self.parts(block).skip_pool for block in self.blocks]
        return [i for i, pool in enumerate(pools) if i == 0 or (pool and max(pool.stride) > 1)]

    def run_block(
        self, index: int, tokens: Tensor, context: Grid, num_prompts: int
    ) -> tuple[Tensor, Grid]:
        blocks = self.blocks
        num_prefix = num_prompts + self.has_class_token
        parts = self.parts(blocks[index])
        # DDP needs a gradient for every weight that trains, even one of zero.
        is_last = index == len(blocks) - 1
        prefix_only = is_last and self.reads_class_token_only and not parts.trains_grid_queries
        frozen = not any(p.requires_grad for p in blocks[index].parameters())
        recompute = frozen and torch.is_grad_enabled() and not self.checkpointed
        outputs = [
            run_pooling_block(
                parts,
                piece,
                context,
                num_prompts,
                num_prefix,
                prefix_only=prefix_only,
                recompute=recompute,
            )
            for piece in cpu_pieces(tokens)
        ]
        return (
            outputs[0] if len(outputs) == 1 else (torch.cat([x for x, _ in outputs]), outputs[0][1])
        )
