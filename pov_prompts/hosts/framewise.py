"""The host for an image model that runs on each frame, followed by a small temporal head."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pov_prompts._utils.errors import InputError
from pov_prompts.hosts.base import Host
from pov_prompts.hosts.layers import Layers
from pov_prompts.kernels import still
from pov_prompts.method import motion
from pov_prompts.method.mixture import MixedHeads
from pov_prompts.method.pooling import COSINES, ROWS, folded, folded_width

MAX_FEATURES = 17_280


def _frames(clips: Tensor) -> Tensor:
    return clips.transpose(1, 2).flatten(0, 1)


class Framewise(Host):
    """Frames are folded into the batch. The image model ends at the last layer the head reads."""

    classifier_name = "head"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.image: Host = model.image_host
        self.steps: int = model.clip_shape[0]
        self._changed: Tensor | None = None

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
        tokens, context = self.image.embed(_frames(clips))
        if still.skip_still.get():
            if any(isinstance(leaf, Tensor) for leaf in tree_leaves(context)):  # Positions.
                raise InputError(still.UNSUPPORTED)
            count = tokens.shape[1] - self.image.num_prefix_tokens
            self._changed = still.changed_patches(clips, count)
        return tokens, context

    def run_block(
        self, index: int, tokens: Tensor, context: Any, num_prompts: int
    ) -> tuple[Tensor, Any]:
        self.image.checkpointed = self.checkpointed
        if self._changed is None or self._changed.all():
            return self.image.run_block(index, tokens, context, num_prompts)
        changed = still.ChangedTokens(self._changed, tokens)
        return changed.run(lambda some: self.image.run_block(index, some, context, 0)[0]), context

    def by_time(self, tokens: Tensor) -> Tensor:
        return tokens[:, self.image.num_prefix_tokens :].unflatten(0, (-1, self.steps))

    def pool(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError("The head reads several layers: see `features`.")

    @property
    def pooled_width(self) -> int:
        """The number of pooled token features, not counting the optical-flow ones."""
        channels = sum(self.width(index) for index in self.tapped_layers)
        return folded_width(ROWS, channels, MAX_FEATURES)

    @property
    def classifies_motion(self) -> bool:
        """Whether the classifier reads optical flow too. Those of adapter formats 1 to 3 do not."""
        return getattr(self.model.head, "in_features", 0) > self.pooled_width

    def make_room(self, stored: Mapping[str, Tensor]) -> None:
        weight, means = stored.get("head.weight"), stored.get("head.means")
        if weight is None or weight.ndim != 2:
            return
        (count, width), old = weight.shape, self.model.head
        if width - self.pooled_width not in (0, motion.SIZE):
            raise InputError(f"The stored head takes {width} features, not {self.pooled_width}.")
        kinds = 0 if means is None else len(means)
        if kinds and (kinds - 1, count, width) != stored.get("head.other_weights", weight).shape:
            raise InputError("The stored heads for simulated views do not fit together.")
        shape = (getattr(old, "out_features", 0), getattr(old, "in_features", 0))
        if shape != (count, width) or kinds != len(getattr(old, "means", ())):
            with torch.random.fork_rng(devices=[]):
                new = MixedHeads(width, count, kinds) if kinds else nn.Linear(width, count)
            new.requires_grad_(any(p.requires_grad for p in old.parameters()))
            self.set_classifier(new.to(next(self.model.parameters())).train(old.training))

    def features(self, layers: Layers, clips: Tensor) -> Tensor:
        self.check(clips)
        own = replace(layers, tapped=self.tapped_layers)  # It shares the caller's `taps`.
        frames = clips
        if layers.token_dropout >= 0.5 and self.steps >= 2 * COSINES:  # Every other frame.
            frames = clips[:, :, int(torch.randint(2, (), device="cpu")) :: 2]
            self.steps = frames.shape[2]
        own(self, *self.embed(frames))
        return self.features_of_taps(layers, clips)

    def features_of_taps(self, layers: Layers, clips: Tensor) -> Tensor:
        """The features of `clips`, whose frames' tokens are already in `layers.taps`."""
        if self.classifies_motion:
            layers.motion_of(clips.detach().mean(1))
        return self.features_after(layers)

    def descriptors(self, layers: Layers) -> Tensor:
        if layers.pooled is None:  # The classifier and a view's head both read it.
            layers.pooled = super().descriptors(layers)
        return layers.pooled

    def features_after(self, layers: Layers) -> Tensor:
        pooled = folded(self.descriptors(layers), MAX_FEATURES)
        if layers.motion is None or not self.classifies_motion:
            return pooled
        return torch.cat([pooled, layers.motion], 1)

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
        features = self.features_of_taps(seen, clips)
        return self.model.head(features.to(next(self.model.head.parameters(), features).dtype))
