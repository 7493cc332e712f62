"""torchvision's MViT, v1 and v2."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pov_prompts.hosts.pooling.block import PoolingBlock
from pov_prompts.hosts.pooling.host import MViTHost
from pov_prompts.hosts.pooling.relative import Grid, RelativePositions


def _offsets(queries: int, keys: int) -> Tensor:
    q_at = torch.arange(queries)[:, None] * max(keys / queries, 1.0)
    return (q_at + torch.arange(keys - 1, -1, -1) * max(queries / keys, 1.0)).long()


class TorchvisionMViT(MViTHost):
    has_class_token = True
    reads_class_token_only = True

    @property
    def classifier_name(self) -> str:  # type: ignore[override]
        head = self.model.head  # Users often put a bare linear layer in place of the whole head.
        return f"head.{len(head) - 1}" if isinstance(head, nn.Sequential) else "head"

    @property
    def stem(self) -> Any:
        return self.model.conv_proj

    @property
    def grid(self) -> Grid:
        return (self.model.pos_encoding.temporal_size, *self.model.pos_encoding.spatial_size)

    @property
    def blocks(self) -> Sequence[Any]:
        return self.model.blocks

    def embed(self, clips: Tensor) -> tuple[Tensor, Grid]:
        return self.model.pos_encoding(self.stem(clips).flatten(2).transpose(1, 2)), self.grid

    def parts(self, block: Any) -> PoolingBlock:
        attn = block.attn
        pools = (attn.pool_q, attn.pool_k, attn.pool_v)
        tables = (attn.rel_pos_t, attn.rel_pos_h, attn.rel_pos_w)
        return PoolingBlock(
            num_heads=attn.num_heads,
            norm1=block.norm1,
            qkv=[attn.qkv],
            pools=[None if pool is None else pool.pool for pool in pools],
            pool_norms=[None if pool is None else pool.norm_act for pool in pools],
            project=[attn.project],
            skip_pool=None if block.pool_skip is None else block.pool_skip.pool,
            norm2=block.norm2,
            mlp=block.mlp,
            drop_paths=(block.stochastic_depth, block.stochastic_depth),
            widen_attention=block.project if block.proj_after_attn else None,
            widen_mlp=None if block.proj_after_attn else block.project,
            positions=None if tables[0] is None else RelativePositions(tables, _offsets, True),
            residual=attn.residual_pool,
            residual_skips_class=not attn.residual_with_cls_embed,
        )

    def pool(self, tokens: Tensor) -> Tensor:
        return self.model.norm(tokens[:, 0])

    def output(self, tokens: Tensor) -> Tensor:
        return self.model.head(self.pool(tokens))
