"""transformers' VideoMAE and ViViT, with or without a classifier."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from pov_prompts.hosts.base import Host
from pov_prompts.hosts.layers import Layers


class _Transformers(Host):
    layout = "BTCHW"

    @property
    def classifier_name(self) -> str | None:  # type: ignore[override]
        return "classifier" if hasattr(self.model, "classifier") else None

    @property
    def body(self) -> Any:
        return self.model.base_model

    @property
    def input_shape(self) -> tuple[int, ...]:
        config, size = self.model.config, self.body.embeddings.patch_embeddings.image_size
        return (config.num_frames, config.num_channels, *size)

    def width(self, index: int) -> int:
        return self.model.config.hidden_size

    def set_classifier(self, classifier: nn.Module) -> None:
        super().set_classifier(classifier)
        self.model.num_labels = self.model.config.num_labels = getattr(
            classifier, "out_features", 0
        )

    def normed(self, tokens: Tensor) -> Tensor:
        return tokens if self.body.layernorm is None else self.body.layernorm(tokens)

    @abstractmethod
    def headless_output(self, tokens: Tensor, hidden_states: Any) -> Any: ...

    def call(
        self,
        layers: Layers,
        clips: Tensor,
        *,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        num_items_in_batch: Any = None,
        **stem_options: Any,
    ) -> Any:
        from transformers.modeling_outputs import ImageClassifierOutput

        config = self.model.config
        if output_attentions:
            raise ValueError("A model with view prompts does not give attention maps.")
        if not stem_options.get("interpolate_pos_encoding"):
            self.check(clips)
        tokens, _ = self.embed(clips, **stem_options)
        tracing = (
            config.output_hidden_states if output_hidden_states is None else output_hidden_states
        )
        trace = [tokens] if tracing else None
        tokens = layers(self, tokens, None, trace)
        hidden_states = None if trace is None else tuple(trace)
        if self.classifier is None:
            output = self.headless_output(self.normed(tokens), hidden_states)
        else:
            logits, loss = self.output(tokens), None
            if labels is not None:
                loss = self.model.loss_function(
                    labels, logits, config, num_items_in_batch=num_items_in_batch
                )
            output = ImageClassifierOutput(loss=loss, logits=logits, hidden_states=hidden_states)
        as_object = config.return_dict if return_dict is None else return_dict
        return output if as_object else output.to_tuple()


class VideoMAE(_Transformers):
    @property
    def blocks(self) -> Sequence[Any]:
        return self.body.encoder.layer

    def embed(self, clips: Tensor, bool_masked_pos: Tensor | None = None) -> tuple[Tensor, None]:
        return self.body.embeddings(clips, bool_masked_pos), None

    def pool(self, tokens: Tensor) -> Tensor:
        if not self.model.config.use_mean_pooling:
            return self.normed(tokens[:, 0])
        return tokens.mean(1) if self.classifier is None else self.model.fc_norm(tokens.mean(1))

    def headless_output(self, tokens: Tensor, hidden_states: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        return BaseModelOutput(last_hidden_state=tokens, hidden_states=hidden_states)


class ViViT(_Transformers):
    num_prefix_tokens = 1

    @property
    def blocks(self) -> Sequence[Any]:
        return self.body.layers

    def embed(self, clips: Tensor, interpolate_pos_encoding: bool = False) -> tuple[Tensor, None]:
        return self.body.embeddings(clips, interpolate_pos_encoding), None

    def pool(self, tokens: Tensor) -> Tensor:
        return self.normed(tokens[:, 0])

    def headless_output(self, tokens: Tensor, hidden_states: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        pooled = None if self.body.pooler is None else self.body.pooler(tokens)
        return BaseModelOutputWithPooling(
            last_hidden_state=tokens, pooler_output=pooled, hidden_states=hidden_states
        )
