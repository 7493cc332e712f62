"""The stand-in host of any module. It runs whole and takes no prompts, but views can own heads.

What a head reads is found by watching the operations of one call. The watcher belongs to that call
and its thread, so nothing is put on the model.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.tensors import batch_size
from pov_prompts.hosts.base import Host
from pov_prompts.hosts.layers import Layers
from pov_prompts.method.corrections import MAX_INPUTS
from pov_prompts.method.outputs import main_tensor, with_main
from pov_prompts.method.pooling import describe, folded

STAGES = 3
MAX_FLAT_OUTPUTS = 2048
"""A larger output is a set of tokens or a feature map, and a head corrects its channels."""

_HEAD_NAMES = ("head", "fc", "classifier")
_ON_MAPS = {"conv2d", "conv3d"} | {f"{a}avg_pool{n}d" for a in ("", "adaptive_") for n in (2, 3)}
_AFTER_SOFTMAX = {
    *("view", "reshape", "flatten", "squeeze", "permute", "transpose", "contiguous", "clone"),
    *("float", "to", "mean", "adaptive_avg_pool2d", "adaptive_avg_pool3d"),
}


class _Watcher(TorchFunctionMode):
    """Sees one call.

    Attributes:
        linear_input: That of the last linear layer.
        maps: The last feature map of each of the last few sizes, channels last.
        logits: Softmax outputs, each with what it would be had the softmax been left off.
    """

    def __init__(self, batch: int, batch_first: bool, wants_maps: bool) -> None:
        super().__init__()
        self.batch, self.batch_first, self.wants_maps = batch, batch_first, wants_maps
        self.linear_input: Tensor | None = None
        self.maps: list[Tensor] = []
        self.logits: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if not args or not isinstance(given := args[0], Tensor):
            return result
        if name == "softmax":
            self._note_logits(result, given.to(result.dtype))
        elif name in _AFTER_SOFTMAX and (logits := self.without_softmax(given)) is not given:
            self._note_logits(result, func(logits, *args[1:], **(kwargs or {})))
        elif name == "linear" and self._by_input(given):
            self.linear_input = given
        elif name == "layer_norm" and self.wants_maps:
            self._note_map(given)
        elif name in _ON_MAPS and self.wants_maps:
            self._note_map(given.movedim(1, -1))
            self._note_map(result.movedim(1, -1))
        return result

    def _by_input(self, tensor: Tensor) -> bool:
        """Whether each row belongs to one input. Frames or windows folded into the batch do not."""
        known = tensor.ndim > 1 and (self.batch_first or tensor.ndim != 3)
        return known and bool(tensor.shape[0] == self.batch)

    def _note_map(self, values: Tensor) -> None:
        grid = values.shape[1:-1]
        if self._by_input(values) and any(side > 1 for side in grid) and values.shape[-1] > 3:
            self.maps = [*(m for m in self.maps if m.shape[1:-1] != grid), values][-STAGES:]

    def _note_logits(self, probabilities: Tensor, logits: Tensor) -> None:
        # Earlier attention maps are let go. Other heads' `[B, K]` cost nothing to keep.
        self.logits = [*(p for p in self.logits if p[0].ndim == 2), (probabilities, logits)]

    def without_softmax(self, tensor: Tensor) -> Tensor:
        for probabilities, logits in self.logits:
            if probabilities is tensor:
                return logits
        return tensor


def _channel_axis(output: Tensor) -> int | None:
    """None for an output that is taken whole, such as logits or a chunk of actions."""
    if output.ndim <= 2 or output.shape[1:].numel() <= MAX_FLAT_OUTPUTS:
        return None
    return 2 if output.ndim == 3 else 1


def _averaged(values: Tensor) -> Tensor:
    """`[B, ..., D] -> [B, D]`"""
    return (values if values.ndim == 2 else values.flatten(1, -2).mean(1)).float()


def _as_rows(output: Tensor) -> Tensor:
    if (axis := _channel_axis(output)) is None:
        return output.reshape(output.shape[0], -1).float()
    return _averaged(output.movedim(axis, -1))


def _descriptor(vectors: Sequence[Tensor], maps: Sequence[Tensor]) -> Tensor:
    parts = [folded(vector[:, None], MAX_INPUTS // 3) for vector in vectors]
    room = MAX_INPUTS - sum(part.shape[1] for part in parts)
    for values in maps:
        by_time = values.flatten(2, 3) if values.ndim == 5 else values.flatten(1, -2)[:, None]
        parts.append(folded(describe([by_time]), room // len(maps)))
    return torch.cat(parts, 1)[:, None]


class Opaque(Host):
    """Its input is whatever the model takes, and its output has any final softmax left off."""

    layout = ""
    input_shape = ()
    blocks = ()
    tapped_layers = (0,)  # type: ignore[assignment]

    @property
    def classifier_name(self) -> str | None:  # type: ignore[override]
        """The linear layer that ends the model, or is named as its head; never one in a block."""
        modules = dict(self.model.named_modules())
        counts = Counter(type(module) for module in modules.values())
        blocks = tuple(
            f"{name}."
            for name, module in modules.items()
            if name and counts[type(module)] > 1 and "container" not in type(module).__module__
        )
        weighted = [
            name
            for name, module in modules.items()
            if name and module._parameters and not name.startswith(blocks)
        ]
        last = [name for name, module in modules.items() if module._parameters][-1:]
        for name in reversed(weighted):
            is_head = name in last or name.partition(".")[0] in _HEAD_NAMES
            if is_head and isinstance(modules[name], nn.Linear):
                return name
        return None

    def _has_no_layers(self, *_: Any) -> Any:
        raise NotImplementedError("An opaque model runs whole.")

    width = embed = pool = _has_no_layers  # type: ignore[assignment]

    def _forward(self, inputs: Any, options: Mapping[str, Any]) -> Any:
        """Pass `inputs` as one argument, or as several if that is what `forward` names."""
        if isinstance(inputs, Mapping | list | tuple) and not isinstance(
            self.model, torch.jit.ScriptModule
        ):
            named = inspect.signature(self.model.forward).parameters.values()
            needed = [
                p for p in named if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
            ]
            if not isinstance(inputs, Mapping) and len(needed) == len(inputs) > 1:
                return self.model(*inputs, **options)
            if isinstance(inputs, Mapping) and (
                len(needed) != 1 or set(inputs) <= {p.name for p in named}
            ):
                return self.model(**inputs, **options)
        return self.model(inputs, **options)

    def _run(self, layers: Layers, inputs: Any, **options: Any) -> tuple[Any, Tensor | None]:
        """The output, and the input of the last linear layer if that can be told."""
        # New lists and dicts, since models such as SlowFast write into the one that they get.
        rows = layers.rows
        inputs = tree_map_only(Tensor, lambda x: x if rows is None else x[rows], inputs)
        batch_first = all(getattr(m, "batch_first", True) for m in self.model.modules())
        seen = _Watcher(batch_size(inputs), batch_first, bool(layers.tapped))
        with seen:
            output = self._forward(inputs, options)
        main = seen.without_softmax(main_tensor(output))
        if main is not main_tensor(output):
            output = with_main(output, seen.without_softmax)
        features = None if seen.linear_input is None else _averaged(seen.linear_input)
        if layers.tapped:
            if main.shape[0] != seen.batch:
                raise InputError(
                    f"For {seen.batch} inputs, {type(self.model).__name__} gives an output of "
                    f"shape {tuple(main.shape)}. A view's head needs a row for each input."
                )
            vectors = [_as_rows(main)] if features is None else [features, _as_rows(main)]
            layers.taps.append(_descriptor(vectors, seen.maps))
        layers.last = _as_rows(main) if features is None or self.classifier is None else features
        return output, features

    def call(self, layers: Layers, clips: Any, **options: Any) -> Any:
        return self._run(layers, clips, **options)[0]

    def read(self, layers: Layers, clips: Any) -> tuple[Tensor, Tensor]:
        output, features = self._run(layers, clips)
        outputs = _as_rows(main_tensor(output))
        return (outputs if features is None or self.classifier is None else features), outputs

    def features(self, layers: Layers, clips: Any) -> Tensor:
        return self.read(layers, clips)[0]

    def features_after(self, layers: Layers) -> Tensor:
        assert layers.last is not None
        return layers.last

    def descriptors(self, layers: Layers) -> Tensor:
        return layers.taps[-1]

    def amended(self, output: Any, amend: Callable[[Tensor], Tensor], labels: Any = None) -> Any:
        if labels is None:
            return with_main(output, partial(_by_channel, amend))
        if not hasattr(self.model, "loss_function"):
            raise InputError(
                f"{type(self.model).__name__}'s own loss would not follow the view's head. Leave "
                "out labels, and compute the loss from the output."
            )
        return super().amended(output, amend, labels)


def _by_channel(amend: Callable[[Tensor], Tensor], output: Tensor) -> Tensor:
    axis = _channel_axis(output)
    return amend(output) if axis is None else amend(output.movedim(axis, -1)).movedim(-1, axis)
