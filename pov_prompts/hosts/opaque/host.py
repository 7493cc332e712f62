"""The fallback host, for any module of no known family."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pov_prompts._utils.errors import InputError
from pov_prompts.hosts.base import Host
from pov_prompts.hosts.layers import Layers
from pov_prompts.hosts.opaque.taps import Taps, averaged
from pov_prompts.hosts.opaque.watcher import ENDINGS, Ending, Source, Tracer, Watcher
from pov_prompts.hosts.opaque.wiring import Wiring
from pov_prompts.method.outputs import main_tensor, with_main

MAX_FLAT_OUTPUTS = 2048
"""A larger output is a set of tokens or a feature map, and a head corrects its channels."""


def _channel_axis(output: Tensor) -> int | None:
    """The axis that a head corrects, or None if it corrects the whole flattened output."""
    if output.ndim <= 2 or output.shape[1:].numel() <= MAX_FLAT_OUTPUTS:
        return None
    return 2 if output.ndim == 3 else 1


def _as_rows(output: Tensor) -> Tensor:
    if (axis := _channel_axis(output)) is None:
        return output.reshape(output.shape[0], -1).float()
    return averaged(output.movedim(axis, -1))


class _Folded(Exception):
    """Stops a forward pass at the first tensor that has frames folded into its batch axis."""


class _UntilFolded(Taps):
    def _seen(self, values: Tensor) -> Tensor:
        super()._seen(values)
        if self.first_folded is not None:
            raise _Folded
        return values


class Opaque(Host):
    """Its input is whatever the model takes, and its output has any final softmax left off."""

    layout = ""
    input_shape = ()
    blocks = ()
    tapped_layers = (0,)  # type: ignore[assignment]
    wiring: Wiring

    # A host is made anew for each call, so these hold the results of that one call.
    _taps: Taps
    _logits: Tensor
    _ending: Ending | None

    def __init__(self, model: Any, wiring: Wiring) -> None:
        super().__init__(model)
        self.wiring = wiring

    def on(self, model: nn.Module) -> Opaque:
        return Opaque(model, self.wiring)

    @property
    def classifier_name(self) -> str | None:  # type: ignore[override]
        return self.wiring.classifier

    @property
    def ending(self) -> str | None:
        return self.wiring.ending

    @property
    def head_sources(self) -> list[str]:
        return self.wiring.sources

    @property
    def can_align(self) -> bool:
        return self.classifier is None or self.wiring.is_linear is not False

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

    def _watched(self, watcher: Watcher, inputs: Any, options: Mapping[str, Any]) -> Any:
        # New lists and dicts, since models such as SlowFast write into the one that they get.
        inputs = tree_map_only(Tensor, lambda x: x, inputs)
        with watcher.taps.hooked() if watcher.taps.named else nullcontext(), watcher:
            return self._forward(inputs, options)

    def _settle_classifier(self, source: Source | None, logits: Tensor, taps: Taps) -> None:
        """Compare the guessed classifier with the layer that the main output came from."""
        wiring, is_linear = self.wiring, False
        if source is not None:
            count = self.model.get_submodule(source.name).out_features
            is_linear = source.is_linear and logits.shape[1:].numel() == count
            if source.name != wiring.classifier:
                if wiring.committed:
                    raise InputError(
                        f"{wiring.classifier!r} was taken for this model's classifier, but its "
                        f"main output comes from another. Wrap with classifier={source.name!r}."
                    )
                wiring.classifier = source.name if is_linear else None
                taps.classifier_input = source.inputs if is_linear else None
        wiring.is_linear = is_linear and taps.has_classifier_input

    @torch.no_grad()
    def _settle_order(self, taps: Taps, inputs: Any, options: Mapping[str, Any]) -> None:
        """Find out whether frames are folded into the batch as `[B * T]` or as `[T * B]`.

        The first clip is run alone up to the first folded tensor, and its rows are looked for in
        the whole batch's.
        """
        first = tree_map_only(
            Tensor, lambda x: x[:1] if x.shape[:1] == (taps.batch,) else x, inputs
        )
        alone = _UntilFolded(self.model, self.wiring, first, describes=True)
        with suppress(_Folded):
            self._watched(Watcher(alone, ()), first, options)
        rows, own = taps.first_folded, alone.first_folded
        if rows is None or own is None or rows.shape != (taps.batch * len(own), *own.shape[1:]):
            return
        by_clip, by_time = ((r - own).abs().max() for r in (rows[: len(own)], rows[:: taps.batch]))
        if by_clip != by_time:  # They tie on copies of a still clip, where either order is right.
            self.wiring.time_major = bool(by_time < by_clip)

    def _run(self, layers: Layers, inputs: Any, **options: Any) -> tuple[Any, Tensor]:
        """The output, and the logits of its main tensor."""
        wiring, rows, is_eager = self.wiring, layers.rows, not torch.compiler.is_compiling()
        if rows is not None:
            inputs = tree_map_only(Tensor, lambda x: x[rows], inputs)
        taps = Taps(self.model, wiring, inputs, bool(layers.tapped))
        names = ENDINGS if wiring.descriptor > 1 else ENDINGS[:1]
        traces = is_eager and wiring.is_linear is None
        watcher = Tracer(taps, names, self.model) if traces else Watcher(taps, names)
        output = self._watched(watcher, inputs, options)
        main = main_tensor(output)
        ending = watcher.ending_of(main)
        logits = main if ending is None else ending.logits
        if ending is not None and ending.name == "softmax":
            output, ending = with_main(output, watcher.without_softmax), None
        if isinstance(watcher, Tracer):
            self._settle_classifier(watcher.sources.get(main), logits, taps)
        if is_eager:
            wiring.ending = None if ending is None else ending.name
            if taps.first_folded is not None and taps.batch > 1:
                self._settle_order(taps, inputs, options)
        self._ending, self._taps, self._logits = ending, taps, logits
        if layers.tapped:
            if main.shape[0] != taps.batch:
                raise InputError(
                    f"For {taps.batch} inputs, {type(self.model).__name__} gives an output of "
                    f"shape {tuple(main.shape)}. A view's head needs a row for each input."
                )
            descriptor, sources = taps.descriptor(_as_rows(logits))
            layers.taps.append(descriptor)
            if is_eager:
                wiring.sources = sources
        return output, logits

    def call(self, layers: Layers, clips: Any, **options: Any) -> Any:
        is_hooked = layers.tapped and self.wiring.features and torch.compiler.is_compiling()
        # Compiled code cannot add hooks.
        run = torch.compiler.disable(self._run) if is_hooked else self._run
        return run(layers, clips, **options)[0]

    def read(self, layers: Layers, clips: Any) -> tuple[Tensor, Tensor]:
        outputs = _as_rows(self._run(layers, clips)[1])
        return self.features_after(layers), outputs

    def features(self, layers: Layers, clips: Any) -> Tensor:
        return self.read(layers, clips)[0]

    def features_after(self, layers: Layers) -> Tensor:
        features = None if self.classifier is None else self._taps.features()
        return _as_rows(self._logits) if features is None else features

    def classify(self, features: Tensor) -> Tensor:
        if not self.can_align:
            raise InputError(
                f"This model's output is not that of its layer {self.classifier_name!r}, so a view "
                "cannot align that layer's input."
            )
        return super().classify(features)

    def descriptors(self, layers: Layers) -> Tensor:
        return layers.taps[-1]

    def video(self, clips: Any) -> Tensor | None:
        """An input is a clip if it has five axes, and three colours on the second or third."""
        if not (isinstance(clips, Tensor) and clips.ndim == 5 and min(clips.shape[3:]) >= 16):
            return None
        colours = [axis for axis in (1, 2) if clips.shape[axis] == 3]
        is_clip = len(colours) == 1 and clips.shape[3 - colours[0]] > 1
        return clips.detach().float().mean(colours[0]) if is_clip else None

    def _amend_main(self, amend: Callable[[Tensor], Tensor], main: Tensor) -> Tensor:
        """Correct the logits, and then apply the model's final log-softmax or sigmoid again."""
        if self._ending is None:
            return _by_channel(amend, main)
        logits = _by_channel(amend, self._logits)
        # Uncorrected rows keep the model's own output. Recomputing it could differ, since the model
        # may average after its final activation.
        changed = (logits != self._logits).reshape(main.shape[0], -1).any(1)
        return torch.where(
            changed.view(-1, *[1] * (main.ndim - 1)), self._ending.apply(logits), main
        )

    def amended(self, output: Any, amend: Callable[[Tensor], Tensor], labels: Any = None) -> Any:
        amend = partial(self._amend_main, amend)
        if labels is None:
            return with_main(output, amend)
        if not hasattr(self.model, "loss_function"):
            raise InputError(
                f"{type(self.model).__name__}'s own loss would ignore the view's head. Leave "
                "out labels, and compute the loss from the output."
            )
        return super().amended(output, amend, labels)


def _by_channel(amend: Callable[[Tensor], Tensor], output: Tensor) -> Tensor:
    axis = _channel_axis(output)
    return amend(output) if axis is None else amend(output.movedim(axis, -1)).movedim(-1, axis)
