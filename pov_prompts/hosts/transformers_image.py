"""transformers' image towers: ViT, DINOv2, DINOv3, CLIP and SigLIP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pov_prompts.hosts.transformers_base import TransformersHost, pair


def _pooled_output(tokens: Tensor, pooled: Tensor | None, hidden_states: Any) -> Any:
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    return BaseModelOutputWithPooling(tokens, pooled, hidden_states)


class _Tower(TransformersHost):
    layout = "BCHW"
    num_prefix_tokens = 1

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.body.config.num_channels, *pair(self.body.config.image_size))


class ViT(_Tower):
    """Its position embeddings are interpolated to another size only if the caller asks."""

    def resizing(self, images: Tensor) -> dict[str, bool]:
        return {} if self.accepts(images.shape[1:]) else {"interpolate_pos_encoding": True}

    def embed(self, clips: Tensor, **options: Any) -> tuple[Tensor, Any]:
        return self.body.embeddings(clips, **self.resizing(clips) | options), None

    def reference(self, clips: Tensor) -> Any:
        return self.model(clips, **self.resizing(clips))


class DINOv2(_Tower):
    @property
    def num_prefix_tokens(self) -> int:  # type: ignore[override]
        return 1 + getattr(self.body.config, "num_register_tokens", 0)

    @property
    def trial_shape(self) -> tuple[int, ...]:
        return tuple(min(size, 224) for size in self.input_shape)

    def accepts(self, shape: Sequence[int]) -> bool:
        return shape[0] == self.input_shape[0]

    def embed(self, clips: Tensor, bool_masked_pos: Tensor | None = None) -> tuple[Tensor, Any]:
        return self.body.embeddings(clips, bool_masked_pos), None

    def pool(self, tokens: Tensor) -> Tensor:
        if self.classifier is None:
            return super().pool(tokens)
        tokens = self.normed(tokens)
        return torch.cat([tokens[:, 0], tokens[:, self.num_prefix_tokens :].mean(1)], 1)

    def headless_output(self, tokens: Tensor, hidden_states: Any) -> Any:
        tokens = self.normed(tokens)
        return _pooled_output(tokens, tokens[:, 0], hidden_states)


class DINOv3(DINOv2):
    """Its layers apply rotary positions only to the trailing patch tokens, never to prompts."""

    @property
    def body(self) -> Any:
        return self.model

    def normed(self, tokens: Tensor) -> Tensor:
        return self.body.norm(tokens)

    def embed(self, clips: Tensor, bool_masked_pos: Tensor | None = None) -> tuple[Tensor, Any]:
        body = self.body
        rotary = body.rotary_emb if hasattr(body, "rotary_emb") else body.rope_embeddings
        clips = clips.to(body.embeddings.patch_embeddings.weight.dtype)
        return body.embeddings(clips, bool_masked_pos), {"position_embeddings": rotary(clips)}


class _Contrastive(ViT):
    @property
    def body(self) -> Any:
        return getattr(self.model, "vision_model", self.model)

    def normed(self, tokens: Tensor) -> Tensor:
        return self.body.post_layernorm(tokens)


class CLIP(_Contrastive):
    def embed(self, clips: Tensor, **options: Any) -> tuple[Tensor, Any]:
        tokens = self.body.pre_layrnorm(super().embed(clips, **options)[0])
        return tokens, {"attention_mask": None}

    def pool(self, tokens: Tensor) -> Tensor:
        if self.classifier is not None:
            return tokens[:, 1:].mean(1)
        pooled, projection = super().pool(tokens), getattr(self.model, "visual_projection", None)
        return pooled if projection is None else projection(pooled)

    def headless_output(self, tokens: Tensor, hidden_states: Any) -> Any:
        from transformers.models.clip.modeling_clip import CLIPVisionModelOutput

        if hasattr(self.model, "visual_projection"):
            return CLIPVisionModelOutput(self.pool(tokens), tokens, hidden_states)
        return _pooled_output(tokens, self.pool(tokens), hidden_states)


class SigLIP(_Contrastive):
    num_prefix_tokens = 0

    def embed(self, clips: Tensor, **options: Any) -> tuple[Tensor, Any]:
        return super().embed(clips, **options)[0], {"attention_mask": None}

    def pool(self, tokens: Tensor) -> Tensor:
        tokens, attentive = self.normed(tokens), self.classifier is None and self.body.use_head
        return self.body.head(tokens) if attentive else tokens.mean(1)

    def headless_output(self, tokens: Tensor, hidden_states: Any) -> Any:
        pooled = self.pool(tokens) if self.body.use_head else None
        return _pooled_output(self.normed(tokens), pooled, hidden_states)
