"""What transformers' models have in common."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from pov_prompts.hosts.base import Host
from pov_prompts.hosts.layers import Layers


def pair(size: int | Sequence[int]) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)


class TransformersHost(Host):
    """A bare encoder, or one under a classifier. By default it is laid out as a ViT."""

    @property
    def classifier_name(self) -> str | None:  # type: ignore[override]
        return "classifier" if hasattr(self.model, "classifier") else None

    @property
    def body(self) -> Any:
        return self.model.base_model

    @property
    def blocks(self) -> Sequence[Any]:
        """The transformer layers, whose attribute name depends on the model and the release."""
        owner = getattr(self.body, "encoder", getattr(self.body, "model", self.body))
        return owner.layers if hasattr(owner, "layers") else owner.layer

    def width(self, index: int) -> int:
        return self.body.config.hidden_size

    def run_block(
        self, index: int, tokens: Tensor, context: Any, num_prompts: int
    ) -> tuple[Tensor, Any]:
        """The context holds the layer's keyword arguments, if it takes any."""
        output = self.blocks[index](tokens, **(context or {}))
        return output if isinstance(output, Tensor) else output[0], context

    def normed(self, tokens: Tensor) -> Tensor:
        return tokens if self.body.layernorm is None else self.body.layernorm(tokens)

    def pool(self, tokens: Tensor) -> Tensor:
        return self.normed(tokens[:, 0])

    def set_classifier(self, classifier: nn.Module) -> None:
        super().set_classifier(classifier)
        self.model.num_labels = self.model.config.num_labels = getattr(
            classifier, "out_features", 0
        )

    def headless_output(self, tokens: Tensor, hidden_states: Any) -> Any:
        """What a model with no classifier makes of the last layer's tokens."""
        from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling

        tokens = self.normed(tokens)
        if not hasattr(self.body, "pooler"):
            return BaseModelOutput(last_hidden_state=tokens, hidden_states=hidden_states)
        pooled = None if self.body.pooler is None else self.body.pooler(tokens)
        return BaseModelOutputWithPooling(tokens, pooled, hidden_states)

    def amended(self, output: Any, amend: Callable[[Tensor], Tensor], labels: Any = None) -> Any:
        """Also update a bare encoder's second output, such as `pooler_output`, to match."""
        output = super().amended(output, amend, labels)
        tokens, second = [*output[:], None][:2]
        assert isinstance(tokens, Tensor)
        if self.classifier is not None or tokens.ndim != 3 or not isinstance(second, Tensor):
            return output
        pooler = getattr(self.body, "pooler", None)
        second = amend(second) if pooler is None else pooler(tokens)
        if isinstance(output, tuple):
            return (tokens, second, *output[2:])
        output[list(output)[1]] = second
        return output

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
        tokens, context = self.embed(clips, **stem_options)
        tracing = (
            config.output_hidden_states if output_hidden_states is None else output_hidden_states
        )
        trace = [tokens] if tracing else None
        tokens = layers(self, tokens, context, trace)
        hidden_states = None if trace is None else tuple(trace)
        if self.classifier is None:
            output = self.headless_output(tokens, hidden_states)
        else:
            logits, loss = self.output(tokens), None
            if labels is not None:
                loss = self.model.loss_function(
                    labels, logits, config, num_items_in_batch=num_items_in_batch
                )
            output = ImageClassifierOutput(loss=loss, logits=logits, hidden_states=hidden_states)
        as_object = config.return_dict if return_dict is None else return_dict
        return output if as_object else output.to_tuple()
