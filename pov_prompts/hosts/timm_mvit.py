"""timm's MViTv2, for images, and the video model that `load_backbone` makes of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pov_prompts.hosts.pooling.block import PoolingBlock
from pov_prompts.hosts.pooling.host import MViTHost, grid_after
from pov_prompts.hosts.pooling.relative import Grid, RelativePositions


def offsets(queries: int, keys: int) -> Tensor:
    q_step, k_step = max(keys / queries, 1.0), max(queries / keys, 1.0)
    apart = torch.arange(queries)[:, None] * q_step - torch.arange(keys) * k_step
    return (apart + (keys - 1) * k_step).long()


class TimmMViT(MViTHost):
    layout = "BCHW"
    classifier_name = "head.fc"

    @property
    def stem(self) -> Any:
        return self.model.patch_embed.proj

    @property
    def grid(self) -> Grid:
        stage = self.model.stages[0]
        pool = stage.blocks[0].shortcut_pool_attn
        strides = (1, 1) if pool is None else pool.stride
        return tuple(n * stride for n, stride in zip(stage.feat_size, strides, strict=True))

    def accepts(self, shape: Sequence[int]) -> bool:
        if self.model.pos_embed is not None:
            return super().accepts(shape)
        sizes = zip(grid_after(self.stem, shape[1:]), self.grid, strict=True)
        return shape[0] == self.stem.in_channels and all(n <= most for n, most in sizes)

    @property
    def has_class_token(self) -> bool:
        return self.model.cls_token is not None

    @property
    def reads_class_token_only(self) -> bool:
        return self.model.global_pool == "token"

    @property
    def blocks(self) -> Sequence[Any]:
        return [block for stage in self.model.stages for block in stage.blocks]

    def embed(self, clips: Tensor) -> tuple[Tensor, Grid]:
        tokens, grid = self.patches(clips)
        if self.has_class_token:
            tokens = torch.cat([self.model.cls_token.expand(tokens.shape[0], -1, -1), tokens], 1)
        if self.model.pos_embed is not None:
            tokens = tokens + self.model.pos_embed
        return tokens.contiguous(), tuple(grid)

    def patches(self, clips: Tensor) -> tuple[Tensor, Grid]:
        return self.model.patch_embed(clips)

    def positions(self, attn: Any) -> RelativePositions:
        return RelativePositions((attn.rel_pos_h, attn.rel_pos_w), offsets, False)

    def parts(self, block: Any) -> PoolingBlock:
        attn = block.attn
        return PoolingBlock(
            num_heads=attn.num_heads,
            norm1=block.norm1,
            qkv=[attn.qkv],
            pools=[attn.pool_q, attn.pool_k, attn.pool_v],
            pool_norms=[attn.norm_q, attn.norm_k, attn.norm_v],
            project=[attn.proj],
            skip_pool=block.shortcut_pool_attn,
            norm2=block.norm2,
            mlp=block.mlp,
            drop_paths=(block.drop_path1, block.drop_path2),
            widen_attention=block.shortcut_proj_attn,
            widen_mlp=block.shortcut_proj_mlp,
            positions=self.positions(attn) if attn.rel_pos_type == "spatial" else None,
            residual=attn.residual_pooling,
        )

    def pool(self, tokens: Tensor) -> Tensor:
        return self.model.forward_head(self.model.norm(tokens), pre_logits=True)

    def output(self, tokens: Tensor) -> Tensor:
        return self.model.head(self.pool(tokens))


class TimmVideoMViT(TimmMViT):
    layout = "BCTHW"

    @property
    def grid(self) -> Grid:
        return self.model.patch_embed.grid

    def accepts(self, shape: Sequence[int]) -> bool:
        return MViTHost.accepts(self, shape)

    def patches(self, clips: Tensor) -> tuple[Tensor, Grid]:
        return self.model.patch_embed(clips), self.grid

    def positions(self, attn: Any) -> RelativePositions:
        return RelativePositions((attn.rel_pos_t, attn.rel_pos_h, attn.rel_pos_w), offsets, True)
