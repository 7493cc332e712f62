"""The wrapped model: the host's stem, its layers with prompts, and its head."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import PathLike, new_files
from pov_prompts.adapters.card import Scores
from pov_prompts.adapters.folder import FILES
from pov_prompts.adapters.publish import push_folder
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.backbones.weights import lora
from pov_prompts.backbones.weights.install import count_classes
from pov_prompts.backbones.weights.names import share_weights
from pov_prompts.backbones.weights.snapshot import Snapshot
from pov_prompts.hosts import Host
from pov_prompts.hosts.layers import Layers
from pov_prompts.hosts.registry import host_type_of, without_peft
from pov_prompts.method.heads import MAX_INPUTS
from pov_prompts.method.masking import MaskPrompts
from pov_prompts.method.pooling import folded
from pov_prompts.method.prompts import View, ViewPrompts
from pov_prompts.model.save import write_model
from pov_prompts.model.undo import Undo


class _Switch(threading.local):
    """The models whose prompts this thread has turned off."""

    def __init__(self) -> None:
        self.off: tuple[nn.Module, ...] = ()  # torch.compile would not guard on a class default.


_switch = _Switch()


class Reading(NamedTuple):
    """A row for each clip.

    Attributes:
        features: `[B, D]`, the classifier's input.
        outputs: `[B, K]`, the logits after any head of the view; with no classifier, the embedding.
        descriptors: `[B, F]`, what a view's head reads, if they were needed or asked for.
    """

    features: Tensor
    outputs: Tensor
    descriptors: Tensor | None


class PromptedModel(nn.Module):
    """A backbone with view prompts. `wrap_with_view_prompts` and the loaders make these.

    Attributes:
        backbone: The host.
        view_prompts: The module that holds the prompts.
        masks: The masking prompts, if any.
        classes: The name of each output, if known.
        class_parts: The verb and noun of each output, if known.
        preprocessing: Turns uint8 clips into this model's input, if known.
        token_dropout: The share of its tokens that a timm ViT leaves out in training mode.
    """

    def __init__(
        self,
        backbone: nn.Module,
        view_prompts: ViewPrompts,
        masks: MaskPrompts | None,
        base_snapshot: Snapshot,
        undo: Undo,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.view_prompts = view_prompts
        self.masks = masks
        self.base_snapshot = base_snapshot
        self.classes: list[str] | None = None
        self.class_parts: list[list[str]] | None = None
        self.preprocessing: Preprocessing | None = None
        self.gradient_checkpointing = False
        self.token_dropout = 0.0
        self._host_type = host_type_of(backbone)
        self._undo = undo

    @property
    def host(self) -> Host:
        return self._host_type(without_peft(self.backbone))

    @property
    def views(self) -> list[str]:
        return list(self.view_prompts.views)

    def forward(
        self,
        clips: Tensor | None = None,
        view: View = None,
        *,
        boxes: Tensor | None = None,
        pixel_values: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Give the host's kind of output, with logits where its head would apply a softmax.

        Args:
            clips: In the host's own layout. `pixel_values` is transformers' name for them.
            view: A name or id for the batch, one for each clip, or None for the joint prompt. Ids
                of shape `[passes, B]` run the batch several times and give `passes * B` rows.
            boxes: `[B, T, 3, 4]`, for the masking prompts, which apply in training mode only.
            labels: Passed with `options` to a transformers host, which then gives its loss.
        """
        clips = pixel_values if clips is None else clips
        if clips is None:
            raise TypeError("The model needs clips, or pixel_values.")
        if labels is not None:
            options["labels"] = labels
        if self._prompts_on():
            clips = self.apply_masks(clips, boxes)
        host, (layers, ids) = self.host, self._layers(view, clips.shape[0])
        output = host.call(layers, clips, **options)
        if not layers.tapped:
            return output
        descriptors = folded(host.descriptors(layers), MAX_INPUTS)
        amend = partial(self.view_prompts.apply_heads, descriptors=descriptors, view_ids=ids)
        return host.amended(output, amend, labels)

    def features(self, clips: Tensor, view: View = None) -> Tensor:
        """One vector for each clip, `[B, D]`: the classifier's input, or else the embedding."""
        if self.view_prompts.head_views and count_classes(self.host) is None:
            return self.read(clips, view).outputs
        return self.host.features(self._layers(view, clips.shape[0])[0], clips)

    def read(self, clips: Tensor, view: View = None, *, describe: bool = False) -> Reading:
        """What one pass gives, in float32 even under autocast, where close classes would tie."""
        host, (layers, ids) = self.host, self._layers(view, clips.shape[0])
        with_heads = bool(layers.tapped)
        if describe:
            layers.tapped = host.tapped_layers
        features, outputs = host.read(layers, clips)
        descriptors = folded(host.descriptors(layers), MAX_INPUTS) if layers.tapped else None
        if with_heads and descriptors is not None:
            outputs = self.view_prompts.apply_heads(outputs, descriptors, ids)
        return Reading(features, outputs, descriptors)

    def features_and_logits(self, clips: Tensor, view: View = None) -> tuple[Tensor, Tensor]:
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

    def _prompts_on(self) -> bool:
        return not any(model is self for model in _switch.off)

    def _layers(self, view: View, batch_size: int) -> tuple[Layers, Tensor]:
        if getattr(self.host.blocks[0], "_is_fsdp_managed_module", False):
            raise InputError("FSDP is unsupported: prompts call parts of each block. Use DDP.")
        ids = self.view_prompts.ids(view, batch_size)
        prompts, updates = self.view_prompts(ids.flatten()) if self._prompts_on() else ({}, [])
        passes = ids.shape[0] if ids.ndim == 2 else 1
        dropout = self.token_dropout if self.training else 0.0
        with_heads = self._prompts_on() and self.view_prompts.needs_heads(ids)
        tapped = self.host.tapped_layers if with_heads else ()
        layers = Layers(prompts, updates, passes, self.gradient_checkpointing, dropout, tapped)
        return layers, ids.flatten()

    def add_view(self, name: str, *, rank: int = 0, source: bool = False) -> None:
        """Add a view that starts as the joint prompt, with a low-rank update if `rank` is set.

        Unless `source` puts it into the joint prompt, no other prediction changes.
        """
        self.view_prompts.add_view(name, source=source)
        try:
            if rank:
                self.view_prompts.add_bottleneck(name, self.host.widths, rank)
        except InputError:
            self.drop_view(name)
            raise

    def rename_view(self, old: str, new: str) -> None:
        self.view_prompts.rename_view(old, new)

    def drop_view(self, name: str) -> None:
        """Remove a view, from the joint prompt too. The ids of later views go down by one."""
        self.view_prompts.drop_view(name)

    def train(self, mode: bool = True) -> Self:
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

    def for_view(self, view: str | None) -> "FixedView":
        """A module on the same weights that always uses `view`, for callers that cannot pass it."""
        self.view_prompts.index(view)
        return FixedView(self, view)

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        """Recompute each layer in the backward pass. transformers' arguments are ignored."""
        self.gradient_checkpointing = True

    def gradient_checkpointing_disable(self) -> None:
        self.gradient_checkpointing = False

    def add_lora(self, rank: int) -> None:
        """Add peft's LoRA to the attention's query and value projections, on a twin of the host."""
        self.backbone = share_weights(self.backbone)
        lora.add_lora(self.backbone, rank)
        self.train(self.training)

    def merge_lora(self) -> None:
        """Fold LoRA into the backbone's weights. An adapter saved afterwards holds those."""
        lora.merge_lora(self.backbone)

    def unwrap(self) -> nn.Module:
        """Give back the host, with the modes and `requires_grad` flags that it came with."""
        return self._undo.restore()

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

    def forward(self, clips: Tensor | None = None, **options: Any) -> Any:
        return self.model(clips, view=self.view, **options)
