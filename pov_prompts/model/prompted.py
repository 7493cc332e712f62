"""The wrapped model: the host's stem, its layers with prompts, and its head."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import PathLike, new_files
from pov_prompts._utils.tensors import batch_size
from pov_prompts.adapters.card import Scores
from pov_prompts.adapters.folder import FILES
from pov_prompts.adapters.publish import push_folder
from pov_prompts.backbones.weights import lora
from pov_prompts.backbones.weights.install import count_classes
from pov_prompts.hosts import Host
from pov_prompts.hosts.layers import Layers
from pov_prompts.method.bottlenecks import Bottleneck
from pov_prompts.method.choices import Passes, ViewChoice
from pov_prompts.method.corrections import MAX_INPUTS
from pov_prompts.method.pooling import folded
from pov_prompts.method.view import View
from pov_prompts.model.checks import hooks_honoured
from pov_prompts.model.parts import ModelParts
from pov_prompts.model.save import write_model
from pov_prompts.model.twins import twin_of


class _Switch(threading.local):
    """The models whose prompts this thread has turned off."""

    def __init__(self) -> None:
        self.off: tuple[nn.Module, ...] = ()  # torch.compile would not guard on a class default.


_switch = _Switch()


class Reading(NamedTuple):
    """A row for each clip.

    Attributes:
        features: `[B, D]`, the classifier's input, before any alignment.
        outputs: `[B, K]`, the logits, before any log-softmax or sigmoid; with no classifier, the
            embedding.
        descriptors: `[B, F]`, what a view's head reads, if they were needed or asked for.
    """

    features: Tensor
    outputs: Tensor
    descriptors: Tensor | None


def _descriptors(host: Host, layers: Layers, clips: Any) -> Tensor | None:
    if not layers.tapped:
        return None
    pooled, video = folded(host.descriptors(layers), MAX_INPUTS), host.video(clips)
    return pooled if video is None else torch.cat([pooled, layers.motion_of(video)], 1)


def _corrected(
    host: Host,
    views: dict[int, View],
    ids: Tensor,
    features: Tensor | None,
    descriptors: Tensor | None,
    outputs: Tensor,
) -> Tensor:
    """`outputs`, with each row corrected by its own view. `ids` is `[1]` or `[B]`."""
    ids, result = ids.view(-1, *[1] * (outputs.ndim - 1)), outputs
    for index, view in views.items():
        own = view.correct(outputs, features, descriptors, host.classify)
        result = torch.where(ids == index, own, result)
    return result


class PromptedModel(ModelParts):
    """A backbone with view prompts. `wrap_with_view_prompts` and the loaders make these.

    Attributes:
        backbone: The host.
        view_prompts: The module that holds the views: `view_prompts[name]` is one.
        masks: The masking prompts, if any.
        classes: The name of each output, if known.
        class_parts: The verb and noun of each output, if known.
        preprocessing: Turns uint8 clips into this model's input, if known.
        token_dropout: The share of its tokens that a timm ViT leaves out in training mode.
    """

    feature_cache: Path | None = None
    gradient_checkpointing = False
    token_dropout = 0.0
    _replica_is_off = False

    def forward(
        self,
        clips: Any = None,
        view: ViewChoice | Passes = None,
        *,
        boxes: Tensor | None = None,
        pixel_values: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Give the host's kind of output, with logits where its head would apply a softmax.

        Args:
            clips: The host's own input. `pixel_values` and `pixel_values_videos` are transformers'
                names for it.
            view: A name or id for the batch, one for each clip, or None for the joint prompt. Ids
                of shape `[passes, B]` run the batch several times and give `passes * B` rows.
            boxes: `[B, T, 3, 4]`, for the masking prompts, which apply in training mode only.
            labels: Passed with `options` to a transformers host, which then gives its loss.
        """
        names = {"pixel_values": pixel_values, "pixel_values_videos": pixel_values_videos}
        named = {name: given for name, given in names.items() if given is not None}
        if clips is None and self.is_opaque and (named or options):
            clips, options = named | options, {}
        elif clips is None and not named:
            raise TypeError("The model needs clips, or pixel_values.")
        clips = next(iter(named.values())) if clips is None else clips
        if labels is not None:
            options["labels"] = labels
        clips = self._as_input(clips)
        if self._prompts_on():
            clips = self.apply_masks(clips, boxes)
        host = self.host
        with nullcontext() if torch.compiler.is_compiling() else hooks_honoured(self):
            layers, ids = self._layers(host, view, clips)
            output = host.call(layers, clips, **options)
        if not (views := self._correcting(ids)):
            return output
        aligns = any(one.alignment is not None for one in views.values())
        features = host.features_after(layers).float() if aligns else None
        amend = partial(_corrected, host, views, ids, features, _descriptors(host, layers, clips))
        return host.amended(output, amend, labels)

    def features(self, clips: Any, view: ViewChoice = None) -> Tensor:
        """One vector for each clip, `[B, D]`.

        It is the classifier's input before any alignment or, with no classifier, the embedding
        that `forward` gives.
        """
        host, clips = self.host, self._as_input(clips)
        if count_classes(host) is None and any(v.corrects for _, v in self.view_prompts.items()):
            return self.read(clips, view).outputs
        return host.features(self._layers(host, view, clips)[0], clips)

    def read(self, clips: Any, view: ViewChoice = None, *, describe: bool = False) -> Reading:
        """`read_raw` and then `correct`."""
        ids = self.view_prompts.rows(view, batch_size(clips))[0]
        return self._correct(self.read_raw(clips, view, describe=describe), ids)

    def read_raw(self, clips: Any, view: ViewChoice = None, *, describe: bool = False) -> Reading:
        """Run the backbone with the views' tokens and bottlenecks, but no alignment or head.

        The result is in float32 even under autocast, where close classes would tie. It has
        descriptors if `describe` is set, or if a head may need them.
        """
        host, clips = self.host, self._as_input(clips)
        layers, _ = self._layers(host, view, clips)
        if describe:
            layers.tapped = host.tapped_layers
        features, outputs = host.read(layers, clips)
        if self.is_opaque and self.classes and len(self.classes) != outputs.shape[1]:
            raise InputError(
                f"The model has {len(self.classes)} class names, but {outputs.shape[1]} outputs."
            )
        return Reading(features, outputs, _descriptors(host, layers, clips))

    def correct(self, raw: Reading, view: ViewChoice | View = None) -> Reading:
        """Apply the views' alignments and heads to the outputs of `read_raw`, on any device.

        `view` may also be a `View` that is not in the model, on the model's device.
        """
        prompts = self.view_prompts
        moved = Reading._make(part if part is None else part.to(prompts.device) for part in raw)
        if isinstance(view, View):
            outputs = view.correct(
                moved.outputs, moved.features, moved.descriptors, self.host.classify
            )
        else:
            outputs = self._correct(moved, prompts.ids(view, len(raw.outputs))).outputs
        return raw._replace(outputs=outputs.to(raw.outputs.device))

    def _correct(self, raw: Reading, ids: Tensor) -> Reading:
        features, outputs, descriptors = raw
        outputs = _corrected(self.host, self._correcting(ids), ids, features, descriptors, outputs)
        return Reading(features, outputs, descriptors)

    def _correcting(self, ids: Tensor) -> dict[int, View]:
        """The views that may correct a row with one of these ids, by id."""
        views = self.view_prompts.among(ids) if self._prompts_on() else {}
        return {index: view for index, view in views.items() if view.corrects}

    def refuses(self, familiarity: Tensor, view: str | None) -> Tensor:
        """Which `familiarity` scores are under the view's threshold for "none of these", if any."""
        rejection = None if view is None else self.view_prompts.get(view).rejection
        return familiarity < (-torch.inf if rejection is None else rejection.threshold.item())

    def features_and_logits(self, clips: Any, view: ViewChoice = None) -> tuple[Tensor, Tensor]:
        return self.read(clips, view)[:2]

    def apply_masks(self, clips: Tensor, boxes: Tensor | None) -> Tensor:
        """The clips as the backbone sees them: in training mode, with the masking prompts added."""
        if boxes is not None and self.masks is None:
            raise InputError("Boxes need masking prompts. Wrap with masks=MaskPrompts().")
        if boxes is None or self.masks is None or not self.training:
            return clips
        self.host.check(clips)
        channels = self.host.layout.index("C")
        return self.masks(clips.movedim(channels, -3), boxes).movedim(-3, channels)

    def _as_input(self, clips: Any) -> Any:
        """A known host takes one tensor, which PySlowFast's callers put in a list."""
        if self.is_opaque or isinstance(clips, Tensor):
            return clips
        if isinstance(clips, list | tuple) and len(clips) == 1 and isinstance(clips[0], Tensor):
            return clips[0]
        raise InputError(f"This model takes one tensor of clips, not a {type(clips).__name__}.")

    def _prompts_on(self) -> bool:
        """False inside `prompts_disabled`, in that thread."""
        return not (self._replica_is_off or any(model is self for model in _switch.off))

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()  # It will run in another thread.
        replica._replica_is_off = not self._prompts_on()
        return replica

    def _layers(self, host: Host, view: ViewChoice | Passes, clips: Any) -> tuple[Layers, Tensor]:
        """The `Layers` that run the host with these views' prompts, and each output row's view."""
        first = host.blocks[0] if len(host.blocks) else self.backbone
        if getattr(first, "_is_fsdp_managed_module", False):
            raise InputError("FSDP is unsupported: the wrapper needs whole weights. Use DDP.")
        batch, on = batch_size(clips), self._prompts_on()
        ids, rows = self.view_prompts.rows(view, batch)
        prompts, bottlenecks = self.view_prompts(ids, rows) if on else ({}, [])
        has_heads = any(one.head is not None for one in self._correcting(ids).values())
        layers = Layers(
            prompts=prompts,
            bottlenecks=bottlenecks,
            rows=rows,
            batch_size=batch,
            checkpointing=self.gradient_checkpointing,
            token_dropout=self.token_dropout if self.training else 0.0,
            tapped=host.tapped_layers if has_heads else (),
        )
        return layers, ids

    def add_view(self, name: str, *, rank: int = 0, source: bool = False) -> None:
        """Add a view that starts as the joint prompt, with a bottleneck adapter if `rank` is set.

        Unless `source` puts it into the joint prompt, neither adding nor training it changes any
        other prediction.
        """
        bottleneck = Bottleneck(self.host.widths, rank) if rank else None
        self.view_prompts.add_view(name, source=source)
        self.view_prompts.get(name).bottleneck = bottleneck

    def rename_view(self, old: str, new: str) -> None:
        self.view_prompts.rename_view(old, new)

    def drop_view(self, name: str) -> None:
        """Remove a view, from the joint prompt too. The ids of later views go down by one."""
        self.view_prompts.drop_view(name)

    @contextmanager
    def training_only(self, view: str) -> Iterator[list[nn.Parameter]]:
        """Inside this block, only an added view's tokens and bottleneck adapter can learn.

        It gives their parameters, for the optimiser, and restores every flag on leaving.
        """
        prompts = self.view_prompts
        if prompts.views[prompts.index(view)] in prompts.sources:
            raise InputError(
                f"{view!r} is a source view: training it would move the joint prompt. Add a view."
            )
        flags = [(parameter, parameter.requires_grad) for parameter in self.parameters()]
        try:
            self.requires_grad_(False)
            yield list(prompts.get(view).requires_grad_(True).parameters())
        finally:
            for parameter, flag in flags:
                parameter.requires_grad_(flag)

    def train(self, mode: bool = True) -> PromptedModel:
        """Set the mode. What is frozen stays in eval mode, so that its dropout is off."""
        super().train(mode)
        if mode and not all(p.requires_grad for p in self.backbone.parameters()):
            self.backbone.eval()
            for block in self.host.blocks:
                block.train(all(p.requires_grad for p in block.parameters()))
            for layer in lora.lora_layers(self.backbone).values():
                layer.train(any(p.requires_grad for p in layer.parameters()))
        return self

    @contextmanager
    def prompts_disabled(self) -> Iterator[None]:
        """Give the host's own output inside this block, in this thread."""
        before = _switch.off
        _switch.off = (*before, self)
        try:
            yield
        finally:
            _switch.off = before

    def for_view(self, view: str | None) -> FixedView:
        """A module on the same weights that always uses `view`, for callers that cannot pass it."""
        self.view_prompts.index(view)
        return FixedView(self, view)

    def cache_features(self, folder: PathLike | None) -> None:
        """Keep each clip's features in `folder`, for later calls and commands. None stops that.

        `train_frozen`, `adapt`, `suggest_labels` and `evaluate` use them. A clip is run again when
        its pixels, the backbone's weights, its view's prompts or the precision have changed.
        """
        self.feature_cache = None if folder is None else Path(folder).resolve()

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        """Recompute each layer in the backward pass. transformers' arguments are ignored."""
        self.gradient_checkpointing = True

    def gradient_checkpointing_disable(self) -> None:
        self.gradient_checkpointing = False

    activation_checkpointing_enable = gradient_checkpointing_enable
    activation_checkpointing_disable = gradient_checkpointing_disable

    def add_lora(self, rank: int) -> None:
        """Add peft's LoRA to the attention's query and value projections, on a twin of the host."""
        self.backbone = twin_of(self.backbone)
        lora.add_lora(self.backbone, rank)
        self.train(self.training)

    def merge_lora(self) -> None:
        """Fold LoRA into the backbone's weights. An adapter saved afterwards holds those."""
        lora.merge_lora(self.backbone)

    def save_pretrained(
        self, folder: PathLike, *, scores: Scores | None = None, overwrite: bool = False
    ) -> None:
        """Write an adapter: all of it or, on any failure, nothing. `scores` go on its card."""
        with new_files(folder, FILES, overwrite=overwrite) as staging:
            write_model(self, staging, scores)

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        """Upload the adapter, and return the commit's URL.

        Takes `private` (true by default, for a new repository), `token`, `revision`, `subfolder`,
        `scores`, and `base`: a repository that already holds this backbone's weights.
        """
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            return push_folder(Path(folder), repo_id, **options)


class FixedView(nn.Module):
    """A wrapped model with its view chosen."""

    def __init__(self, model: PromptedModel, view: str | None) -> None:
        super().__init__()
        self.model = model
        self.view = view
        self.training = model.training

    def forward(self, clips: Any = None, **options: Any) -> Any:
        return self.model(clips, view=self.view, **options)
