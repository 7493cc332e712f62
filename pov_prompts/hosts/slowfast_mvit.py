"""PySlowFast's own MViT, v1 and v2, which is the paper's host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.hosts.pooling.block import PoolingBlock
from pov_prompts.hosts.pooling.host import MViTHost
from pov_prompts.hosts.pooling.relative import Grid, RelativePositions
from pov_prompts.hosts.timm_mvit import offsets


def _positions(attn: Any) -> RelativePositions | None:
    tables = [getattr(attn, f"rel_pos_{axis}", None) for axis in "thw"]
    some = next((table for table in tables if table is not None), None)
    if some is None:
        return None
    zeros = some.new_zeros(1, some.shape[1])
    return RelativePositions(tuple(zeros if t is None else t for t in tables), offsets, True)


class SlowFastMViT(MViTHost):
    classifier_name = "head.projection"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if getattr(model, "enable_rev", False) or getattr(model, "enable_detection", False):
            raise InputError(
                "A reversible MViT, or one with a detection head, cannot take view prompts. "
                "Wrap it with num_tokens=0."
            )

    @property
    def layout(self) -> str:  # type: ignore[override]
        return "BCTHW" if len(self.stem.stride) == 3 else "BCHW"

    @property
    def stem(self) -> Any:
        return self.model.patch_embed.proj

    @property
    def grid(self) -> Grid:
        return tuple(self.model.patch_dims[-len(self.stem.stride) :])

    @property
    def has_class_token(self) -> bool:
        return self.model.cls_embed_on

    @property
    def _averages_first(self) -> bool:
        return getattr(self.model, "use_mean_pooling", False)

    @property
    def reads_class_token_only(self) -> bool:
        return self.has_class_token and not self._averages_first

    @property
    def blocks(self) -> Sequence[Any]:
        return self.model.blocks

    def _position_table(self) -> Tensor:
        model = self.model
        if not model.sep_pos_embed:
            return model.pos_embed
        table = (model.pos_embed_temporal[:, :, None] + model.pos_embed_spatial).flatten(1, 2)
        return torch.cat([model.pos_embed_class, table], 1) if self.has_class_token else table

    def embed(self, clips: Tensor) -> tuple[Tensor, Grid]:
        model, tokens = self.model, self.stem(clips).flatten(2).transpose(1, 2)
        if self.has_class_token:
            tokens = torch.cat([model.cls_token.expand(tokens.shape[0], -1, -1), tokens], 1)
        if getattr(model, "use_fixed_sincos_pos", False):  # The model adds this table twice.
            tokens = tokens + model.pos_embed
        if getattr(model, "use_abs_pos", True):
            tokens = tokens + self._position_table()
        if model.drop_rate:
            tokens = model.pos_drop(tokens)
        if model.norm_stem is not None:
            tokens = model.norm_stem(tokens)
        return tokens.contiguous(), tuple(model.patch_dims)

    def parts(self, block: Any) -> PoolingBlock:
        attn = block.attn
        widen = block.proj if block.dim != block.dim_out else None
        widens_early = getattr(block, "dim_mul_in_att", False)
        return PoolingBlock(
            num_heads=attn.num_heads,
            norm1=block.norm1,
            qkv=[attn.qkv] if hasattr(attn, "qkv") else [attn.q, attn.k, attn.v],
            pools=[attn.pool_q, attn.pool_k, attn.pool_v],
            pool_norms=[getattr(attn, f"norm_{role}", None) for role in "qkv"],
            project=[attn.proj, attn.proj_drop] if attn.drop_rate > 0 else [attn.proj],
            skip_pool=block.pool_skip,
            norm2=block.norm2,
            mlp=block.mlp,
            drop_paths=(block.drop_path, block.drop_path),
            widen_attention=widen if widens_early else None,
            widen_mlp=None if widens_early else widen,
            positions=_positions(attn),
            pool_first=attn.pool_first,
            residual=getattr(attn, "residual_pooling", False),
            residual_skips_class=True,
        )

    def pool(self, tokens: Tensor) -> Tensor:
        norm, head = self.model.norm, self.model.head
        if self._averages_first:
            pooled = norm(tokens[:, int(self.has_class_token) :].mean(1))
        else:
            pooled = norm(tokens[:, 0]) if self.has_class_token else norm(tokens).mean(1)
        return head.dropout(pooled) if hasattr(head, "dropout") else pooled

    def reference(self, clips: Tensor) -> Tensor:
        return self.logits_within([clips])
