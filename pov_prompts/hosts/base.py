"""The interface between the wrapper and a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError
from pov_prompts.hosts.layers import Layers
from pov_prompts.method.outputs import main_tensor, with_main
from pov_prompts.method.pooling import describe


def replace_module(model: nn.Module, path: str, module: nn.Module) -> None:
    owner, _, name = path.rpartition(".")
    setattr(model.get_submodule(owner), name, module)


class Host(ABC):
    """Splits a model into a stem, blocks and a head, so that prompts can go in between.

    A host is made anew for each call, so it always sees the model's current modules, whatever has
    been swapped in since.

    Attributes:
        layout: The order of the input's axes.
        classifier_name: The path of the model's last linear layer, or None if it has none.
        checkpointed: Whether this call recomputes whole layers in its backward pass.
    """

    layout = "BCTHW"
    classifier_name: str | None = None
    checkpointed = False

    def __init__(self, model: Any) -> None:
        self.model = model

    def on(self, model: nn.Module) -> Host:
        """The same host for another copy of the model."""
        return type(self)(model)

    @classmethod
    def variant(cls, model: Any) -> type[Host]:
        """The host class for this instance, for families in which it depends on the config."""
        return cls

    @property
    @abstractmethod
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input, without the batch axis."""

    @property
    def trial_shape(self) -> tuple[int, ...]:
        """The input shape for the check at wrapping. Override it if a smaller input is quicker."""
        return self.input_shape

    @property
    @abstractmethod
    def blocks(self) -> Sequence[Any]:
        """The transformer layers, in order."""

    @abstractmethod
    def width(self, index: int) -> int:
        """The width of the tokens that go into a layer."""

    @abstractmethod
    def embed(self, clips: Tensor) -> tuple[Tensor, Any]:
        """Give tokens `[B, N, D]`, and whatever else `run_block` needs, such as the grid."""

    @abstractmethod
    def pool(self, tokens: Tensor) -> Tensor:
        """Turn the last layer's tokens, without prompts, into the classifier's input."""

    def run_block(
        self, index: int, tokens: Tensor, context: Any, num_prompts: int
    ) -> tuple[Tensor, Any]:
        """Run a layer on tokens of which the first `num_prompts` are prompts."""
        return self.blocks[index](tokens), context

    @property
    def num_prefix_tokens(self) -> int:
        """How many tokens, such as a class token, come before the patches."""
        return 0

    @property
    def takes_any_patches(self) -> bool:
        """Whether the layers can run on any subset of the patch tokens."""
        return False

    @property
    def tapped_layers(self) -> list[int]:
        """The layers whose tokens a view's head reads: at 1/2, 2/3 and 5/6 of the depth."""
        return sorted({max(0, sixths * len(self.blocks) // 6 - 1) for sixths in (3, 4, 5)})

    @property
    def head_sources(self) -> list[str]:
        """What a view's head reads, in words.

        For a model of no known family, this is known only after a `read` with `describe=True`.
        """
        return [f"the patch tokens of layers {', '.join(map(str, self.tapped_layers))}"]

    @property
    def ending(self) -> str | None:
        """The model's final activation: `"log_softmax"`, `"sigmoid"` or None.

        For a model of no known family, this is known only after the first call.
        """
        return None

    @property
    def can_align(self) -> bool:
        """Whether the outputs equal `classify(features)`, which feature alignment relies on.

        For a model of no known family, this is known only after the first call.
        """
        return True

    def by_time(self, tokens: Tensor) -> Tensor:
        """A layer's patch tokens as `[B, T, N, D]`. Override it unless they are ordered by time."""
        steps = self.input_shape[self.layout.index("T") - 1] if "T" in self.layout else 1
        stem = next((m for m in self.model.modules() if isinstance(m, nn.Conv3d)), None)
        if stem is not None:
            steps = (steps + 2 * int(stem.padding[0]) - stem.kernel_size[0]) // stem.stride[0] + 1
        patches = tokens[:, self.num_prefix_tokens :]
        steps = max(1, min(steps, patches.shape[1]))
        return patches[:, patches.shape[1] % steps :].unflatten(1, (steps, -1))

    def descriptors(self, layers: Layers) -> Tensor:
        """The pooled tokens `[B, R, D]` that a view's head reads.

        Call this after a forward pass through `layers` that recorded the `tapped_layers`.
        """
        return describe([self.by_time(tokens) for tokens in layers.taps])

    def video(self, clips: Any) -> Tensor | None:
        """The input as grey clips `[B, T, H, W]` for optical flow, or None for single images."""
        if "T" not in self.layout or clips.shape[self.layout.index("T")] < 2:
            return None
        return clips.detach().mean(self.layout.index("C"))

    @property
    def classifies_motion(self) -> bool:
        """Whether the classifier's input ends with the clip's optical-flow features."""
        return False

    def make_room(self, stored: Mapping[str, Tensor]) -> None:  # noqa: B027
        """Replace the classifier, if need be, with one that these stored tensors fit."""

    def amended(self, output: Any, amend: Callable[[Tensor], Tensor], labels: Any = None) -> Any:
        """Apply `amend` to the logits that `call` gave, and recompute any loss."""
        output = with_main(output, amend)
        if labels is None:
            return output
        loss = self.loss(main_tensor(output), labels)
        if isinstance(output, tuple):
            return (loss, *output[1:])
        output["loss"] = loss
        return output

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The loss that a model which takes `labels` gives."""
        return self.model.loss_function(labels, logits, self.model.config)

    @property
    def widths(self) -> list[int]:
        return [self.width(index) for index in range(len(self.blocks))]

    def stage_starts(self) -> list[int]:
        """The layers that get new prompts at the block level: by default, each quarter's first."""
        return sorted({quarter * len(self.blocks) // 4 for quarter in range(4)})

    def accepts(self, shape: Sequence[int]) -> bool:
        """Whether the model gives a right answer for inputs of this shape."""
        return tuple(shape) == self.input_shape

    def output(self, tokens: Tensor) -> Any:
        """What the model itself would return, without any final softmax."""
        features = self.pool(tokens)
        return features if self.classifier is None else self.classifier(features)

    def reference(self, clips: Tensor) -> Any:
        """The output of the model's own forward, without any final softmax, to test `output`."""
        return self.model(clips)

    def logits_within(self, inputs: Any) -> Tensor:
        """What the classifier gives during the model's own forward, whatever follows it."""
        if self.classifier is None:
            return self.model(inputs)
        logits: list[Tensor] = []
        with self.classifier.register_forward_hook(lambda _, __, output: logits.append(output)):
            self.model(inputs)
        return logits[0]

    def prepare(self) -> None:  # noqa: B027
        """Change any setting that prompts or LoRA need. The model's output must stay the same."""

    def features(self, layers: Layers, clips: Tensor) -> Tensor:
        """One vector for each clip, `[B, D]`: the classifier's input, or the mean of the tokens."""
        self.check(clips)
        layers(self, *self.embed(clips))
        return self.features_after(layers)

    def features_after(self, layers: Layers) -> Tensor:
        """The `features` of the call that has just gone through `layers`."""
        assert layers.last is not None
        pooled = self.pool(layers.last)
        return pooled if pooled.ndim == 2 else pooled.mean(1)

    def classify(self, features: Tensor) -> Tensor:
        """The classifier's output `[B, K]` in float32; with no classifier, the features."""
        if (classifier := self.classifier) is None:
            return features.float()
        weight = next(classifier.parameters(), features)
        with torch.autocast(features.device.type, enabled=False):
            return classifier(features.to(weight.dtype)).float()

    def read(self, layers: Layers, clips: Tensor) -> tuple[Tensor, Tensor]:
        """`features`, and the classifier's output for them, both in float32."""
        features = self.features(layers, clips)
        return features.float(), self.classify(features)

    @property
    def classifier(self) -> nn.Module | None:
        name = self.classifier_name
        return None if name is None else self.model.get_submodule(name)

    def set_classifier(self, classifier: nn.Module) -> None:
        replace_module(self.model, str(self.classifier_name), classifier)

    def call(self, layers: Layers, clips: Tensor, **options: Any) -> Any:
        """Run the whole model. A host whose models take keyword arguments overrides this."""
        if options:
            raise TypeError(f"{type(self.model).__name__} takes no {', '.join(options)} here.")
        self.check(clips)
        return self.output(layers(self, *self.embed(clips)))

    def check(self, clips: Tensor) -> None:
        if clips.ndim != len(self.layout) or not self.accepts(clips.shape[1:]):
            expected = ", ".join(map(str, self.input_shape))
            raise InputError(
                f"{type(self.model).__name__} takes input of shape [{', '.join(self.layout)}] = "
                f"(B, {expected}), but got {tuple(clips.shape)}. Reorder or resize the input, "
                "or get a model for this shape from load_backbone(name, num_frames=, size=)."
            )
