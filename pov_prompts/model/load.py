"""From an adapter's files to a wrapped model."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pov_prompts._utils.errors import InputError, brief
from pov_prompts._utils.files import PathLike
from pov_prompts._utils.hub import Source
from pov_prompts.adapters.folder import Adapter
from pov_prompts.backbones.family import Built
from pov_prompts.backbones.origin import origin_of
from pov_prompts.backbones.weights.install import copy_tensors, count_classes, install
from pov_prompts.backbones.weights.names import named_weights, share_weights
from pov_prompts.backbones.weights.snapshot import Snapshot, same_fingerprint
from pov_prompts.method.bottlenecks import Bottlenecks
from pov_prompts.method.heads import ViewHead
from pov_prompts.method.masking import MaskPrompts
from pov_prompts.method.prompts import ViewPrompts
from pov_prompts.model.base import stored_base
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.model.save import prompt_tensors
from pov_prompts.model.undo import Undo
from pov_prompts.model.wrap import assemble, checked_host, prompt_widths


def _prompts_for(adapter: Adapter, backbone: nn.Module) -> tuple[ViewPrompts, MaskPrompts | None]:
    """Empty prompts of the adapter's shape, allocated only if the file holds as many values."""
    config, host = adapter.config, checked_host(backbone)
    widths = prompt_widths(host, config.layers) if type(host).__name__ == config.host else {}
    if list(widths.values()) != config.widths:
        raise InputError(
            f"The adapter is for a {config.host} with widths {brief(config.widths)} at layers "
            f"{brief(config.layers)}, which this {type(host.model).__name__} is not."
        )
    claimed = len(config.views) * config.num_tokens * sum(config.widths)
    claimed += (len(config.update_views) * config.update_rank + config.starter_rank) * sum(
        host.widths
    )
    if claimed > 2 * sum(tensor.numel() for tensor in adapter.tensors.values()):
        raise InputError("The adapter's config describes more prompts than its file holds.")
    prompts = ViewPrompts(config.views, widths, config.num_tokens, config.joint, config.dropout)
    prompts.sources = list(config.sources)
    for view in config.update_views:
        prompts.add_bottleneck(view, host.widths, config.update_rank)
    if config.starter_rank:
        prompts.starter = Bottlenecks(host.widths, config.starter_rank)
        prompts.starter.add("starter")
        prompts.starter.requires_grad_(False)
    for index, view in enumerate(config.head_views):
        parts = adapter.group(f"views.heads.{index}")
        if parts.keys() != {"weight", "bias", "gain"}:
            raise InputError(f"The adapter's file lacks part of the head of {view!r}.")
        prompts.set_head(view, ViewHead(**parts))
    if config.mask_size is None:
        return prompts, None
    channels = host.input_shape[host.layout.index("C") - 1]
    return prompts, MaskPrompts(config.mask_size, str(config.mask_kind), channels)


def _apply(adapter: Adapter, backbone: nn.Module, check_base: bool = True) -> PromptedModel:
    config, carried = adapter.config, adapter.group("backbone")
    prompts, masks = _prompts_for(adapter, backbone)
    snapshot = Snapshot.of(named_weights(backbone))
    undo, origin = Undo(backbone), origin_of(backbone)
    try:
        if carried:
            backbone = share_weights(backbone, except_for=carried)
            install(backbone, carried, config.lora)
        if check_base and not same_fingerprint(
            config.fingerprint, snapshot.fingerprint(without=carried)
        ):
            own_base = " load_pretrained() loads it with its own." if config.base else ""
            raise InputError(
                f"The base weights differ from those that the adapter was trained on.{own_base} "
                "To use it on these all the same, pass check_base=False."
            )
        model = assemble(backbone, prompts, masks, origin.snapshot if origin else snapshot, undo)
        rest = {n: t for n, t in adapter.tensors.items() if not n.startswith("backbone.")}
        copy_tensors(prompt_tensors(model), rest, complete=True)
        if config.classes and len(config.classes) != count_classes(model.host):
            raise InputError(f"The head does not fit the adapter's {len(config.classes)} classes.")
    except InputError:
        undo.restore()
        raise
    model.classes, model.class_parts = config.classes, config.class_parts
    model.preprocessing = config.preprocessing or (origin.preprocessing if origin else None)
    return model.eval()


def load_view_prompts(
    backbone: nn.Module, source: PathLike, *, check_base: bool = True, **hub_options: Any
) -> PromptedModel:
    """Put the adapter in a folder or Hub repository on `backbone`: all of it, or raise.

    The backbone is frozen, but its weights and modules are never changed: an adapter with its own
    head or LoRA gets a twin that shares the other weights. So any number of adapters can be
    loaded on one backbone. The result is in eval mode.

    Args:
        check_base: Whether to refuse weights other than those that the adapter was trained on.
        **hub_options: `revision`, `token`, `subfolder` and `local_files_only`.
    """
    return _apply(Adapter.read(Source(os.fspath(source), **hub_options)), backbone, check_base)


def load_with_base(source: Source) -> tuple[PromptedModel, Built]:
    """The adapter at `source` on the backbone that it names, and that backbone as it was built."""
    adapter = Adapter.read(source)
    built = stored_base(adapter.config, source)
    return _apply(adapter, built.model), built


def load_pretrained(source: PathLike, **hub_options: Any) -> PromptedModel:
    """Load a run, or any adapter made on a model from `load_backbone`, with its backbone."""
    return load_with_base(Source(os.fspath(source), **hub_options))[0]


def merge_adapters(
    backbone: nn.Module, sources: Sequence[PathLike], **hub_options: Any
) -> PromptedModel:
    """Load the views of several adapters, which must share the backbone, head and LoRA, as one.

    A view that two of them hold must be the same in both. The joint prompt is made of all of
    their source views, and the starter is the first one's.
    """
    model, *others = (load_view_prompts(backbone, source, **hub_options) for source in sources)

    def identity(one: PromptedModel) -> tuple[object, ...]:
        prompts, weights = one.view_prompts, Snapshot.of(named_weights(one.backbone))
        return prompts.widths, prompts.num_tokens, one.classes, one.preprocessing, weights

    ours = model.view_prompts
    for source, other in zip(sources[1:], others, strict=True):
        if identity(other) != identity(model):
            raise InputError(
                f"{source} and {sources[0]} differ in their head, LoRA, classes, preprocessing or "
                "shape of prompt, so their views cannot be used together."
            )
        theirs = other.view_prompts
        for view in theirs.views:
            given = theirs.owned_by(view)
            if view not in ours.views:
                rank = theirs.updates.rank if theirs.updates and view in theirs.owners else 0
                model.add_view(view, rank=rank, source=view in theirs.sources)
                ours.set_head(view, theirs.head_of(view))
                for mine, tensor in zip(ours.owned_by(view), given, strict=True):
                    mine.copy_(tensor)
            held = ours.owned_by(view)
            if len(held) != len(given) or not all(map(torch.equal, held, given)):
                raise InputError(f"{source} has another view named {view!r}. Rename one first.")
    return model
