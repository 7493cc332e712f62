"""Recording an opaque model's activations, and pooling them into the input of a view's head.

A model may fold `T` frames of each clip into its batch. Such tensors are unfolded, so that the
descriptor keeps their order in time. Axes: `B` clips, `T` frames, `N` patches, `D` channels.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.tensors import batch_size
from pov_prompts.hosts.opaque.wiring import Wiring
from pov_prompts.method.corrections import MAX_INPUTS
from pov_prompts.method.outputs import main_tensor
from pov_prompts.method.pooling import describe, describe_series, folded

MAPS, FRAME_VECTORS = 3, 2
"""How many feature maps and per-frame vectors a head reads: the last of each distinct size."""

_ON_MAPS = {"conv2d", "conv3d"} | {f"{a}avg_pool{n}d" for a in ("", "adaptive_") for n in (2, 3)}
_hooking = threading.Lock()  # PyTorch's hook counter is not thread-safe.


def averaged(values: Tensor) -> Tensor:
    """`[B, ..., D] -> [B, D]`"""
    return (values if values.ndim == 2 else values.flatten(1, -2).mean(1)).float()


def _latest(kept: list[Tensor], new: Tensor, axes: slice, most: int) -> list[Tensor]:
    """The last tensor of each of the last few sizes along `axes`."""
    return [*(old for old in kept if old.shape[axes] != new.shape[axes]), new][-most:]


class Taps:
    """The activations recorded in one call, channels last, with any frames still in the batch.

    Attributes:
        last_input: The input of the last linear layer that has a row for each clip.
        classifier_input: The input of the classifier, which is recognised by its `weight`.
        first_folded: A copy of the first tensor with folded frames, while their order is unknown.
    """

    def __init__(self, model: nn.Module, wiring: Wiring, inputs: Any, describes: bool) -> None:
        self.model, self.wiring, self.batch = model, wiring, batch_size(inputs)
        self.describes = describes
        self.batch_first = all(getattr(m, "batch_first", True) for m in model.modules())
        name = wiring.classifier
        self.weight = None if name is None else getattr(model.get_submodule(name), "weight", None)
        clips = [x for x in tree_leaves(inputs) if isinstance(x, Tensor) and x.ndim > 2]
        self.frame_counts = [
            size for clip in clips for size in clip.shape[1 : min(3, clip.ndim - 1)]
        ]
        self.last_input: Tensor | None = None
        self.classifier_input: Tensor | None = None
        self.first_folded: Tensor | None = None
        self.maps: list[Tensor] = []
        self.frame_vectors: list[Tensor] = []
        self.named: dict[str, list[Tensor]] = {name: [] for name in wiring.features if describes}

    def note(self, name: str, args: Any, result: Tensor) -> None:
        """Record one operation's input or result, if a head may read it."""
        given = args[0]
        if name == "linear":
            if self._frames(given) == 1:
                self.last_input = given
            if len(args) > 1 and args[1] is self.weight:
                self.classifier_input = given
        if not self.describes or self.named or isinstance(given, nn.Parameter):
            return
        if name == "layer_norm":
            self._note_map(given)
        elif name in _ON_MAPS:
            # A convolution's input comes from the clips, so its extra rows must be frames.
            if given.ndim > 3 and given.shape[0] % max(self.batch, 1) == 0:
                self.frame_counts.append(given.shape[0] // max(self.batch, 1))
            self._note_map(given.movedim(1, -1))
            self._note_map(result.movedim(1, -1))
        is_vector = result.ndim > 1 and result.shape[1] == result.shape[1:].numel()
        if is_vector and result.is_floating_point() and self._frames(result) > 1:
            vectors = self._seen(result.flatten(1))
            self.frame_vectors = _latest(self.frame_vectors, vectors, slice(1, 2), FRAME_VECTORS)

    def _frames(self, values: Tensor) -> int:
        """How many rows of `values` each clip has: 1, or its number of frames.

        It is 0 if the first axis is something else, such as attention windows or class embeddings.
        """
        if values.ndim < 2 or not self.batch or (values.ndim == 3 and not self.batch_first):
            return 0
        count, rest = values.shape[0] // self.batch, values.shape[0] % self.batch
        is_frames = self.wiring.descriptor > 1 and count in self.frame_counts
        return count if rest == 0 and (count == 1 or is_frames) else 0

    def _note_map(self, values: Tensor) -> None:
        if self._frames(values) and any(side > 1 for side in values.shape[1:-1]):
            self._seen(values)
            if values.shape[-1] > 3:
                self.maps = _latest(self.maps, values, slice(0, -1), MAPS)

    def _seen(self, values: Tensor) -> Tensor:
        is_first = self.first_folded is None and self.wiring.time_major is None
        if is_first and values.shape[0] != self.batch:
            self.first_folded = values.detach().clone()
        return values

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Collect the outputs that the named modules give in this thread."""
        thread = threading.get_ident()

        def collect(name: str, module: nn.Module, _: Any, output: Any) -> None:
            if threading.get_ident() == thread:
                values = _channels_last(module, main_tensor(output)).clone()
                if values.ndim == 3 and not self.batch_first and values.shape[1] == self.batch:
                    values = values.transpose(0, 1)
                if values.shape[0] % self.batch:
                    raise InputError(
                        f"{name!r} gives {values.shape[0]} rows for {self.batch} inputs, so a head "
                        "cannot read it."
                    )
                self.named[name].append(self._seen(values))

        with _hooking:
            modules = {name: self.model.get_submodule(name) for name in self.named}
            hooks = [m.register_forward_hook(partial(collect, n)) for n, m in modules.items()]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def unfolded(self, values: Tensor) -> Tensor:
        """`[B * T, ...] -> [B, T, ...]`"""
        if self.wiring.time_major:
            return values.unflatten(0, (-1, self.batch)).transpose(0, 1)
        return values.unflatten(0, (self.batch, -1))

    @property
    def has_classifier_input(self) -> bool:
        return self.classifier_input is not None and self._frames(self.classifier_input) > 0

    def features(self) -> Tensor | None:
        """The classifier's input `[B, D]`, or else the last linear layer's, if that can be told."""
        if self.classifier_input is not None and self.has_classifier_input:
            return averaged(self.unfolded(self.classifier_input))
        return None if self.last_input is None else averaged(self.last_input)

    def _by_time(self, values: Tensor) -> Tensor:
        """A feature map as `[B, T, N, D]`, where `T` merges folded frames and its own time axis."""
        frames = values.shape[1] if values.ndim == 5 else 1
        return self.unfolded(values.reshape(values.shape[0], frames, -1, values.shape[-1])).flatten(
            1, 2
        )

    def _of_module(self, name: str) -> Tensor:
        """`[B, T, N, D]`. A module that is called once a frame has its calls put in order."""
        calls = [
            v[:, :, None, None] if v.ndim == 3 and len(v) == self.batch else v
            for v in self.named[name]
        ]
        if not calls or any(values.shape != calls[0].shape for values in calls):
            raise InputError(
                f"A head cannot read {name!r}: the model calls it {len(calls)} times, and it must "
                "run at least once and give one shape. Name another module in features=."
            )
        return torch.cat([self._by_time(values) for values in calls], 1)

    def descriptor(self, outputs: Tensor) -> tuple[Tensor, list[str]]:
        """The head's input `[B, 1, F]`, and a description in words of each of its parts.

        It is pooled from the recorded activations and from `outputs: [B, K]`.
        """
        parts: list[Tensor] = []
        words: list[str] = []

        def room() -> int:
            return MAX_INPUTS - sum(part.shape[1] for part in parts)

        def add(what: str, values: Tensor, most: int, is_map: bool) -> None:
            rows = describe([values]) if is_map else describe_series(values[:, :, 0])
            parts.append(folded(rows, most))
            frames = f", over {values.shape[1]} frames" * (values.shape[1] > 1)
            words.append(f"{what} ({values.shape[-1]} channels{frames})")

        for name in self.named:
            values = self._of_module(name)
            add(f"the output of {name}", values, MAX_INPUTS // len(self.named), values.shape[2] > 1)
        if not self.named:
            last = self.last_input if self.wiring.descriptor == 1 else self.features()
            for what, vector in (("the last linear layer's input", last), ("the output", outputs)):
                if vector is not None:
                    add(what, averaged(vector)[:, None, None], MAX_INPUTS // 3, False)
        # These are more informative than feature maps, so they get more of the size limit.
        for values in self.frame_vectors:
            add("a vector for each frame", self._by_time(values), 2 * room() // 3, False)
        for_maps = room()
        for values in self.maps:
            add("a feature map", self._by_time(values), for_maps // len(self.maps), True)
        return torch.cat(parts, 1)[:, None], words


def _channels_last(module: nn.Module, values: Tensor) -> Tensor:
    """Move the channel axis last.

    It is the axis as long as the module's last parameter. If that is ambiguous, it is axis 1 of a
    feature map and the last axis of a sequence.
    """
    if values.ndim < 3:
        return values.reshape(len(values), -1)
    widths = [len(p) for p in module.parameters() if p.ndim][-1:]
    first, last = values.shape[1] in widths, values.shape[-1] in widths
    return values.movedim(1, -1) if (first if first != last else values.ndim > 3) else values
