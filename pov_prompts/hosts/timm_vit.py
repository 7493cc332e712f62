"""timm's plain transformers, `VisionTransformer` and `Eva`, for images or inflated to video."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pov_prompts.hosts.base import Host


class TimmViT(Host):
    classifier_name = "head"

    @property
    def layout(self) -> str:  # type: ignore[override]
        return "BCTHW" if len(self.input_shape) == 4 else "BCHW"

    @property
    def input_shape(self) -> tuple[int, ...]:
        stem = self.model.patch_embed
        return (getattr(self.model, "in_chans", None) or stem.proj.in_channels, *stem.img_size)

    def accepts(self, shape: Sequence[int]) -> bool:
        return (
            shape[0] == self.input_shape[0]
            if self.model.dynamic_img_size
            else super().accepts(shape)
        )

    @property
    def blocks(self) -> Sequence[Any]:
        return self.model.blocks

    @property
    def num_prefix_tokens(self) -> int:
        return self.model.num_prefix_tokens

    @property
    def takes_any_patches(self) -> bool:
        return getattr(self.model, "rope", None) is None

    def width(self, index: int) -> int:
        return self.model.embed_dim

    def embed(self, clips: Tensor) -> tuple[Tensor, Any]:
        model = self.model
        return model.norm_pre(model.patch_drop(model._pos_embed(model.patch_embed(clips)))), None

    def pool(self, tokens: Tensor) -> Tensor:
        return self.model.forward_head(self.model.norm(tokens), pre_logits=True)

    def output(self, tokens: Tensor) -> Tensor:
        return self.model.forward_head(self.model.norm(tokens))


class TimmEva(TimmViT):
    """The context is the rotary table, whose rows are sines followed by cosines."""

    def prepare(self) -> None:
        for block in self.blocks:  # Otherwise Eva reads qkv.weight itself, which bypasses LoRA.
            block.attn.qkv_bias_separate = True

    def embed(self, clips: Tensor) -> tuple[Tensor, Tensor | None]:
        tokens, rope = self.model._pos_embed(self.model.patch_embed(clips))
        return self.model.norm_pre(tokens), rope

    def run_block(
        self, index: int, tokens: Tensor, context: Tensor | None, num_prompts: int
    ) -> tuple[Tensor, Tensor | None]:
        rope = context
        if rope is not None:
            rope = rope[index] if self.model.rope_mixed else rope
            # Eva rotates every token after its own prefix count, so the table needs an extra row
            # for each prompt. These rows rotate by zero.
            sines = rope.new_zeros(*rope.shape[:-2], num_prompts, rope.shape[-1] // 2)
            rope = torch.cat([torch.cat([sines, sines + 1], -1), rope], -2)
        return self.blocks[index](tokens, rope=rope), context
