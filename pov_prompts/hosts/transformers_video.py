"""transformers' VideoMAE, ViViT, TimeSformer and V-JEPA 2, with or without a classifier."""

from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.hosts.base import Host
from pov_prompts.hosts.transformers_base import TransformersHost, pair


class _Video(TransformersHost):
    layout = "BTCHW"

    @property
    def input_shape(self) -> tuple[int, ...]:
        config, size = self.model.config, self.body.embeddings.patch_embeddings.image_size
        return (config.num_frames, config.num_channels, *pair(size))


class VideoMAE(_Video):
    """It has no class token. Without `use_mean_pooling`, a classifier reads the first patch."""

    @classmethod
    def variant(cls, model: Any) -> type[Host]:
        reads_first = getattr(model, "fc_norm", True) is None
        return VideoMAE if model.config.use_mean_pooling or reads_first else PretrainingVideoMAE

    def embed(self, clips: Tensor, bool_masked_pos: Tensor | None = None) -> tuple[Tensor, None]:
        return self.body.embeddings(clips, bool_masked_pos), None

    def pool(self, tokens: Tensor) -> Tensor:
        if not self.model.config.use_mean_pooling:
            return super().pool(tokens)
        return tokens.mean(1) if self.classifier is None else self.model.fc_norm(tokens.mean(1))


class PretrainingVideoMAE(VideoMAE):
    """No classifier was ever trained on its first patch, so its feature is the mean of all."""

    def pool(self, tokens: Tensor) -> Tensor:
        return self.normed(tokens).mean(1)


class ViViT(_Video):
    num_prefix_tokens = 1

    def embed(self, clips: Tensor, interpolate_pos_encoding: bool = False) -> tuple[Tensor, None]:
        return self.body.embeddings(clips, interpolate_pos_encoding), None


class TimeSformer(_Video):
    """Patches are ordered by position and then by frame. Prompts act as class tokens do."""

    num_prefix_tokens = 1

    def embed(self, clips: Tensor) -> tuple[Tensor, None]:
        if self.model.config.attention_type == "space_only":
            raise InputError("With 'space_only' attention, TimeSformer has no output for a clip.")
        return self.body.embeddings(clips), None

    def by_time(self, tokens: Tensor) -> Tensor:
        return tokens[:, 1:].unflatten(1, (-1, self.model.config.num_frames)).transpose(1, 2)

    def run_block(
        self, index: int, tokens: Tensor, context: None, num_prompts: int
    ) -> tuple[Tensor, None]:
        """Prompts and the class token take part in spatial attention only, in each frame."""
        block, frames = self.blocks[index], self.model.config.num_frames
        if block.attention_type != "divided_space_time":
            return super().run_block(index, tokens, context, num_prompts)

        def attend(attention: Any, norm: Any, groups: Tensor) -> Tensor:
            return block.drop_path(attention(norm(groups.flatten(0, 1)))[0]).view(groups.shape)

        count = num_prompts + 1
        front, by_place = tokens[:, :count], tokens[:, count:].unflatten(1, (-1, frames))
        over_time = attend(block.temporal_attention, block.temporal_layernorm, by_place)
        by_place = by_place + block.temporal_dense(over_time)
        by_frame = torch.cat(
            [front[:, None].expand(-1, frames, -1, -1), by_place.transpose(1, 2)], 2
        )
        over_space = attend(block.attention, block.layernorm_before, by_frame)
        front = front + over_space[:, :, :count].mean(1)
        by_place = by_place + over_space[:, :, count:].transpose(1, 2)
        tokens = torch.cat([front, by_place.flatten(1, 2)], 1)
        mlp = block.output(block.intermediate(block.layernorm_after(tokens)))
        return tokens + block.drop_path(mlp), None


class VJEPA2(TransformersHost):
    """It takes any number of frames, but its rotary positions assume square ones of its size."""

    layout = "BTCHW"

    @property
    def body(self) -> Any:
        return self.model.base_model.encoder

    @property
    def input_shape(self) -> tuple[int, ...]:
        config = self.model.config
        return (config.frames_per_clip, config.in_chans, config.crop_size, config.crop_size)

    @property
    def trial_shape(self) -> tuple[int, ...]:
        return (2 * self.model.config.tubelet_size, *self.input_shape[1:])

    def accepts(self, shape: Any) -> bool:
        frames = shape[0]  # It repeats a single frame, but would drop the last of an odd number.
        whole = frames == 1 or frames % self.model.config.tubelet_size == 0
        return whole and tuple(shape[1:]) == self.input_shape[1:]

    def embed(self, clips: Tensor, skip_predictor: bool = True) -> tuple[Tensor, None]:
        if not skip_predictor:
            raise ValueError("A model with view prompts does not run V-JEPA 2's predictor.")
        return self.body.embeddings(clips), None

    def run_block(
        self, index: int, tokens: Tensor, context: None, num_prompts: int
    ) -> tuple[Tensor, None]:
        """The patches keep their positions. Prompts get position 0, which rotates nothing."""
        positions = torch.arange(-num_prompts, tokens.shape[1] - num_prompts, device=tokens.device)
        return self.blocks[index](tokens, positions.clamp(min=0)[None])[0], None

    def by_time(self, tokens: Tensor) -> Tensor:
        config = self.model.config
        return tokens.unflatten(1, (-1, (config.crop_size // config.patch_size) ** 2))

    def pool(self, tokens: Tensor) -> Tensor:
        tokens = self.normed(tokens)
        return tokens.mean(1) if self.classifier is None else self.model.pooler(tokens)

    def reference(self, clips: Tensor) -> Any:
        return self.model(clips, **({"skip_predictor": True} if self.classifier is None else {}))

    def headless_output(self, tokens: Tensor, hidden_states: Any) -> Any:
        from transformers.models.vjepa2.modeling_vjepa2 import VJEPA2WithMaskedInputModelOutput

        tokens = self.normed(tokens)
        return VJEPA2WithMaskedInputModelOutput(tokens, tokens, hidden_states)
