"""An image model that stays one: it runs frame by frame, under a small temporal head."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor

from pov_prompts.hosts.base import Host
from pov_prompts.hosts.layers import Layers
from pov_prompts.method.pooling import folded

MAX_FEATURES = 17_280


def _frames(clips: Tensor) -> Tensor:
    return clips.transpose(1, 2).flatten(0, 1)


class Framewise(Host):
    """Each frame is a row of tokens. The image model ends at the last layer that the head reads."""

    classifier_name = "head"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.image: Host = model.image_host

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (3, *self.model.clip_shape)

    @property
    def tapped_layers(self) -> list[int]:
        return self.model.tapped_layers

    @property
    def blocks(self) -> Sequence[Any]:
        return self.image.blocks

    def width(self, index: int) -> int:
        return self.image.width(index)

    def stage_starts(self) -> list[int]:
        return self.model.stage_starts

    def prepare(self) -> None:
        self.image.prepare()

    def embed(self, clips: Tensor) -> tuple[Tensor, Any]:
        return self.image.embed(_frames(clips))

    def run_block(
        self, index: int, tokens: Tensor, context: Any, num_prompts: int
    ) -> tuple[Tensor, Any]:
        self.image.checkpointed = self.checkpointed
        return self.image.run_block(index, tokens, context, num_prompts)

    def by_time(self, tokens: Tensor) -> Tensor:
        return self.image.by_time(tokens)[:, 0].unflatten(0, (-1, self.model.clip_shape[0]))

    def pool(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError("The head reads several layers: see `features`.")

    def features(self, layers: Layers, clips: Tensor) -> Tensor:
        self.check(clips)
        layers = replace(layers, tapped=self.tapped_layers)  # It shares the caller's `taps`.
        layers(self, *self.embed(clips))
        return self.features_after(layers)

    def features_after(self, layers: Layers) -> Tensor:
        return folded(self.descriptors(layers), MAX_FEATURES)

    def call(self, layers: Layers, clips: Tensor, **options: Any) -> Tensor:
        if options:
            raise TypeError(f"A frame-by-frame model takes no {', '.join(options)}.")
        return self.read(layers, clips)[1]

    def reference(self, clips: Tensor) -> Tensor:
        """The head's output for the tokens that the image model's own forward makes."""
        seen = Layers()

        def tap(_: Any, __: Any, output: Any) -> None:
            seen.taps.append(output if isinstance(output, Tensor) else output[0])

        with ExitStack() as hooks:
            for index in self.tapped_layers:
                hooks.enter_context(self.blocks[index].register_forward_hook(tap))
            self.image.reference(_frames(clips))
        features = folded(self.descriptors(seen), MAX_FEATURES)
        return self.model.head(features.to(next(self.model.head.parameters(), features).dtype))
