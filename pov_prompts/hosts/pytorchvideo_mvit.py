"""pytorchvideo's MViT. The 0.1.5 release lacks some attributes that its repository has."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.hosts.pooling.block import PoolingBlock
from pov_prompts.hosts.pooling.host import MViTHost
from pov_prompts.hosts.pooling.relative import Grid


def _through(x: Tensor, owner: Any, *names: str) -> Tensor:
    for name in names:
        if (layer := getattr(owner, name, None)) is not None:
            x = layer(x)
    return x


class PytorchvideoMViT(MViTHost):
    @property
    def layout(self) -> str:  # type: ignore[override]
        return "BCTHW" if len(self.stem.stride) == 3 else "BCHW"

    @property
    def classifier_name(self) -> str | None:  # type: ignore[override]
        return "head.proj" if hasattr(self.model.head, "proj") else None

    @property
    def stem(self) -> Any:
        if not hasattr(self.model.patch_embed, "patch_model"):
            raise InputError("A pytorchvideo MViT needs its patch embedding to take view prompts.")
        return self.model.patch_embed.patch_model

    @property
    def _grid_3d(self) -> Grid:
        return tuple(self.model.cls_positional_encoding._patch_embed_shape)

    @property
    def grid(self) -> Grid:
        return self._grid_3d[-len(self.stem.stride) :]

    @property
    def has_class_token(self) -> bool:
        return self.model.cls_positional_encoding.cls_embed_on

    @property
    def reads_class_token_only(self) -> bool:
        pool = getattr(self.model.head, "sequence_pool", None)
        return self.has_class_token and getattr(pool, "mode", None) == "cls"

    @property
    def blocks(self) -> Sequence[Any]:
        return self.model.blocks

    def embed(self, clips: Tensor) -> tuple[Tensor, Grid]:
        stem = ("patch_embed", "cls_positional_encoding", "pos_drop", "norm_patch_embed")
        return _through(clips, self.model, *stem), self._grid_3d

    def parts(self, block: Any) -> PoolingBlock:
        attn = block.attn
        separate = attn.pool_first or getattr(attn, "separate_qkv", True)
        widen = block.proj if block.dim != block.dim_out else None
        widens_early = getattr(block, "dim_mul_in_att", False)
        return PoolingBlock(
            num_heads=attn.num_heads,
            norm1=block.norm1,
            qkv=[attn.q, attn.k, attn.v] if separate else [attn.qkv],
            pools=[attn.pool_q, attn.pool_k, attn.pool_v],
            pool_norms=[getattr(attn, f"norm_{role}", None) for role in "qkv"],
            project=[attn.proj, attn.proj_drop] if attn.dropout_rate > 0 else [attn.proj],
            skip_pool=block.pool_skip,
            norm2=block.norm2,
            mlp=block.mlp,
            drop_paths=(block.drop_path, block.drop_path),
            widen_attention=widen if widens_early else None,
            widen_mlp=None if widens_early else widen,
            pool_first=attn.pool_first,
            residual=getattr(attn, "residual_pool", False),
        )

    def pool(self, tokens: Tensor) -> Tensor:
        tokens = _through(tokens, self.model, "norm_embed")
        return _through(tokens, self.model.head, "sequence_pool", "dropout")

    def reference(self, clips: Tensor) -> Tensor:
        return self.logits_within(clips)
