"""From an adapter's files to a wrapped model."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pov_prompts._utils.errors import InputError, brief, listed
from pov_prompts._utils.files import PathLike
from pov_prompts._utils.hub import Source
from pov_prompts.adapters.folder import Adapter
from pov_prompts.backbones.family import Built
from pov_prompts.backbones.origin import origin_of
from pov_prompts.backbones.weights.install import copy_tensors, count_classes, install
from pov_prompts.backbones.weights.lora import lora_scales
from pov_prompts.backbones.weights.names import is_lora, named_weights
from pov_prompts.backbones.weights.snapshot import Snapshot, same_fingerprint
from pov_prompts.hosts import Host, host_of
from pov_prompts.hosts.opaque import Opaque
from pov_prompts.hosts.registry import without_peft
from pov_prompts.method.bottlenecks import Bottlenecks
from pov_prompts.method.heads import MAX_INPUTS, ViewHead
from pov_prompts.method.masking import MaskPrompts
from pov_prompts.method.prompts import ViewPrompts
from pov_prompts.model.base import pooling_as_stored, stored_base
from pov_prompts.model.checks import check_backbone
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.model.save import prompt_tensors
from pov_prompts.model.undo import Undo
from pov_prompts.model.wrap import assemble, baseline_of, own_backbone, prompt_widths


def _head(adapter: Adapter, index: int) -> ViewHead:
    parts, config = adapter.group(f"views.heads.{index}"), adapter.config
    try:
        if parts.keys() != set(ViewHead.PARTS):
            raise InputError(f"It needs {listed(ViewHead.PARTS)}, but has {listed(parts)}.")
        if not all(part.is_floating_point() for part in parts.values()):
            raise InputError("Its values must be floating-point numbers.")
        head = ViewHead(**parts)
        if head.weight.shape[1] > MAX_INPUTS:
            raise InputError(f"It reads more than the limit of {MAX_INPUTS:,} features.")
        if config.classes and len(head.bias) != len(config.classes):
            raise InputError(f"It has {len(head.bias)} outputs for {len(config.classes)} classes.")
    except InputError as error:
        raise InputError(
            f"The head of {config.head_views[index]!r} is unusable. {error}"
        ) from error
    return head


@torch.no_grad()
def _try_heads(model: PromptedModel) -> None:
    """Refuse heads that do not fit the model. An opaque one has no input to try them on."""
    if model.is_opaque or not model.view_prompts.head_views:
        return
    clip = next(model.parameters()).new_zeros(1, *model.host.trial_shape)
    model.read(clip, model.view_prompts.head_views[0])  # It applies every head.


def _prompts_for(adapter: Adapter, host: Host) -> tuple[ViewPrompts, MaskPrompts | None]:
    """Empty prompts of the adapter's shape, allocated only if the file holds as many values."""
    config, is_family = adapter.config, type(host).__name__ == adapter.config.host
    widths = prompt_widths(host, config.layers) if is_family and config.layers else {}
    if not is_family or list(widths.values()) != config.widths:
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
    if config.starter_rank and host.widths:
        prompts.starter = Bottlenecks(host.widths, config.starter_rank)
        prompts.starter.add("starter")
        prompts.starter.requires_grad_(False)
    for index, view in enumerate(config.head_views):
        prompts.set_head(view, _head(adapter, index))
    if config.mask_size is None:
        return prompts, None
    channels = host.input_shape[host.layout.index("C") - 1] if host.layout else 3
    return prompts, MaskPrompts(config.mask_size, str(config.mask_kind), channels)


def _apply(adapter: Adapter, backbone: nn.Module, check_base: bool = True) -> PromptedModel:
    config, carried = adapter.config, adapter.group("backbone")
    check_backbone(backbone)
    backbone = pooling_as_stored(backbone, config)
    host = Opaque(without_peft(backbone)) if config.host == "Opaque" else host_of(backbone)
    prompts, masks = _prompts_for(adapter, host)
    weights = named_weights(backbone)
    snapshot, undo, origin = Snapshot.of(weights), Undo(backbone), origin_of(backbone)
    baseline = baseline_of(backbone, snapshot)
    try:
        backbone = own_backbone(
            backbone, [*carried, *filter(is_lora, weights)], in_place=not carried
        )
        host = type(host)(without_peft(backbone))
        if carried:
            install(backbone, carried, config.lora, host=host)
        if check_base and not same_fingerprint(
            config.fingerprint, snapshot.fingerprint(without=carried)
        ):
            own_base = " load_pretrained() loads it with its own." if config.base else ""
            raise InputError(
                f"The base weights differ from those that the adapter was trained on.{own_base} "
                "To use it on these all the same, pass check_base=False."
            )
        model = assemble(backbone, type(host), prompts, masks, baseline, undo).eval()
        rest = {n: t for n, t in adapter.tensors.items() if not n.startswith("backbone.")}
        copy_tensors(prompt_tensors(model), rest, complete=True)
        has_count = not model.is_opaque or host.classifier is not None
        if config.classes and has_count and len(config.classes) != count_classes(host):
            raise InputError(f"The head does not fit the adapter's {len(config.classes)} classes.")
        _try_heads(model)
    except InputError:
        undo.restore()
        raise
    model.classes, model.class_parts = config.classes, config.class_parts
    model.preprocessing = config.preprocessing or (origin.preprocessing if origin else None)
    return model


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


def _shared_by_views(model: PromptedModel) -> dict[str, object]:
    prompts, backbone = model.view_prompts, model.backbone
    return {
        "head or LoRA": (Snapshot.of(named_weights(backbone)), lora_scales(backbone)),
        "classes": (model.classes, model.class_parts),
        "preprocessing": model.preprocessing,
        "shape of prompt": (prompts.widths, prompts.num_tokens, model.is_opaque),
        "joint prompt's mode": prompts.joint.mode,
    }


def _is_same_view(view: str, first: ViewPrompts, second: ViewPrompts) -> bool:
    held, given = first.owned_by(view), second.owned_by(view)
    same_role = (view in first.sources) == (view in second.sources)
    return same_role and len(held) == len(given) and all(map(torch.equal, held, given))


def merge_adapters(
    backbone: nn.Module, sources: Sequence[PathLike], **hub_options: Any
) -> PromptedModel:
    """Load the views of several adapters as one, each with its own tokens, bottleneck and head.

    They must agree in all that views share, and in any view that two of them hold. The joint prompt
    is made of all of their source views. The warm start and masks are the first one's.
    """
    if isinstance(sources, str | os.PathLike) or not sources:
        raise InputError("merge_adapters takes a list of one or more adapters.")
    model, *others = (load_view_prompts(backbone, source, **hub_options) for source in sources)
    ours, shared = model.view_prompts, _shared_by_views(model)
    for source, other in zip(sources[1:], others, strict=True):
        for what, value in _shared_by_views(other).items():
            if value != shared[what]:
                raise InputError(
                    f"{source} and {sources[0]} differ in their {what}, so their views cannot be "
                    "used together."
                )
        theirs = other.view_prompts
        for view in theirs.views:
            if view not in ours.views:
                rank = theirs.updates.rank if theirs.updates and view in theirs.owners else 0
                model.add_view(view, rank=rank, source=view in theirs.sources)
                ours.set_head(view, theirs.head_of(view))
                for mine, given in zip(ours.owned_by(view), theirs.owned_by(view), strict=True):
                    mine.copy_(given)
            elif not _is_same_view(view, ours, theirs):
                raise InputError(f"{source} has another view named {view!r}. Rename one first.")
    return model
