"""From an adapter's files to a wrapped model."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pov_prompts._utils.errors import InputError, brief
from pov_prompts._utils.files import PathLike
from pov_prompts._utils.hub import Source
from pov_prompts.adapters.config import AdapterConfig
from pov_prompts.adapters.folder import Adapter
from pov_prompts.backbones.family import Built
from pov_prompts.backbones.origin import origin_of
from pov_prompts.backbones.weights.install import copy_tensors, count_classes, install
from pov_prompts.backbones.weights.lora import lora_scales
from pov_prompts.backbones.weights.names import is_lora, named_weights
from pov_prompts.backbones.weights.snapshot import Snapshot, same_fingerprint
from pov_prompts.hosts import Host, host_of
from pov_prompts.hosts.opaque.host import Opaque
from pov_prompts.hosts.opaque.wiring import Wiring, guess_classifier
from pov_prompts.hosts.registry import without_peft
from pov_prompts.method import motion
from pov_prompts.method.bottlenecks import Bottleneck
from pov_prompts.method.corrections import MAX_INPUTS, PARTS, Part
from pov_prompts.method.masking import MaskPrompts
from pov_prompts.method.prompts import ViewPrompts
from pov_prompts.model.base import pooling_as_stored, stored_base
from pov_prompts.model.checks import check_backbone
from pov_prompts.model.claim import Claim
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.model.save import prompt_tensors
from pov_prompts.model.twins import twin_of
from pov_prompts.model.wrap import assemble, baseline_of, prompt_widths


def _part(adapter: Adapter, view: str, kind: str) -> Part:
    config = adapter.config
    tensors = adapter.group(f"views.by_id.{config.views.index(view)}.{kind}")
    try:
        if not all(tensor.is_floating_point() for tensor in tensors.values()):
            raise InputError("Its values must be floating-point numbers.")
        part = PARTS[kind](**tensors)
        if part.sizes.get("F", 0) > (most := MAX_INPUTS + motion.SIZE):
            raise InputError(f"It reads more than the limit of {most:,} features.")
        if config.classes:
            part.check(K=len(config.classes))
    except InputError as error:
        raise InputError(f"The {kind} of {view!r} is unusable. {error}") from error
    return part


@torch.no_grad()
def _check_parts(model: PromptedModel) -> None:
    """Refuse statistics, alignments and heads whose sizes do not fit the model.

    An opaque model is skipped, since its input shape is unknown and it cannot be run here.
    """
    parts = [part for _, view in model.view_prompts.items() for part in view.parts.values()]
    if model.is_opaque or not parts:
        return
    clip = next(model.parameters()).new_zeros(1, *model.host.trial_shape)
    features, outputs, descriptors = model.read_raw(clip, describe=True)
    assert descriptors is not None
    for part in parts:
        part.check(D=features.shape[1], K=outputs.shape[1], F=descriptors.shape[1])


def stored_prompts(adapter: Adapter, host: Host) -> tuple[ViewPrompts, MaskPrompts | None]:
    """Build the adapter's views and masks.

    A config that describes more values than the file holds is refused before any is allocated.
    """
    config, is_family = adapter.config, type(host).__name__ == adapter.config.host
    widths = prompt_widths(host, config.layers) if is_family and config.layers else {}
    if not is_family or list(widths.values()) != config.widths:
        raise InputError(
            f"The adapter is for a {config.host} with widths {brief(config.widths)} at layers "
            f"{brief(config.layers)}, which this {type(host.model).__name__} is not."
        )
    claimed = len(config.views) * config.num_tokens * sum(config.widths)
    claimed += (sum(config.ranks.values()) + config.starter_rank) * sum(host.widths)
    if claimed > 2 * sum(tensor.numel() for tensor in adapter.tensors.values()):
        raise InputError("The adapter's config describes more prompts than its file holds.")
    prompts = ViewPrompts(config.views, widths, config.num_tokens, config.joint, config.dropout)
    prompts.sources = list(config.sources)
    for view, rank in config.ranks.items():
        prompts[view].bottleneck = Bottleneck(host.widths, rank)
    if config.starter_rank and host.widths:
        prompts.starter = Bottleneck(host.widths, config.starter_rank).requires_grad_(False)
    for view, kinds in config.parts.items():
        for kind in kinds:
            setattr(prompts[view], kind, _part(adapter, view, kind))
    channels = host.input_shape[host.layout.index("C") - 1] if host.layout else 3
    size = config.mask_size
    masks = None if size is None else MaskPrompts(size, str(config.mask_kind), channels)
    rest = {n: t for n, t in adapter.tensors.items() if not n.startswith("backbone.")}
    # The parts were built from the file, and may have filled in defaults that it lacks.
    parts = {id(b) for _, v in prompts.items() for p in v.parts.values() for b in p.buffers()}
    own = prompt_tensors(prompts, masks).items()
    copy_tensors({n: t for n, t in own if n in rest or id(t) not in parts}, rest, complete=True)
    return prompts, masks


def _opaque(model: nn.Module, config: AdapterConfig) -> Opaque:
    """Before format 4 no wiring was stored, and heads read the first kind of descriptor."""
    wiring = config.wiring or Wiring(guess_classifier(model), descriptor=1 if config.parts else 2)
    wiring.check(model)
    return Opaque(model, wiring)


def _apply(adapter: Adapter, backbone: nn.Module, check_base: bool = True) -> PromptedModel:
    config, carried = adapter.config, adapter.group("backbone")
    check_backbone(backbone)
    backbone = pooling_as_stored(backbone, config)
    host = _opaque(without_peft(backbone), config) if config.host == "Opaque" else host_of(backbone)
    prompts, masks = stored_prompts(adapter, host)
    weights = named_weights(backbone)
    snapshot, origin = Snapshot.of(weights), origin_of(backbone)
    baseline = baseline_of(backbone, snapshot)
    with Claim(backbone, host.classifier) as claim:
        changing = [*carried, *filter(is_lora, weights)]
        backbone = twin_of(claim.backbone, copied=changing) if carried else claim.backbone
        host = host.on(without_peft(backbone))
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
        model = assemble(backbone, host, prompts, masks, baseline, claim).eval()
        has_count = not model.is_opaque or host.classifier is not None
        if config.classes and has_count and len(config.classes) != count_classes(host):
            raise InputError(f"The head does not fit the adapter's {len(config.classes)} classes.")
        _check_parts(model)
    model.classes, model.class_parts = config.classes, config.class_parts
    model.preprocessing = config.preprocessing or (origin.preprocessing if origin else None)
    return model


def load_view_prompts(
    backbone: nn.Module, source: PathLike, *, check_base: bool = True, **hub_options: Any
) -> PromptedModel:
    """Load an adapter from a folder or Hub repository onto `backbone`, completely or not at all.

    The backbone is frozen, but its weights and modules are never changed: an adapter with its own
    head or LoRA gets a copy that shares the other weights. So any number of adapters can be loaded
    on one backbone. The result is in eval mode.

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


def _read_by_heads(model: PromptedModel) -> object:
    return model.wiring and (model.wiring.features, model.wiring.descriptor)


def _is_same_view(view: str, first: ViewPrompts, second: ViewPrompts) -> bool:
    held, given = (prompts[view].state_dict() for prompts in (first, second))
    return (
        (view in first.sources) == (view in second.sources)
        and held.keys() == given.keys()
        and all(torch.equal(held[name], given[name]) for name in held.keys() - {"start"})
    )


def merge_adapters(
    backbone: nn.Module, sources: Sequence[PathLike], **hub_options: Any
) -> PromptedModel:
    """Load several adapters as one model that has all their views.

    They must have the same classifier, LoRA, classes, preprocessing, joint mode and prompt shape,
    and a view that two of them hold must be identical. The joint prompt combines all their source
    views. The warm start and masks are the first one's.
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
        if theirs.parts and not ours.parts:
            model.wiring = other.wiring
        elif theirs.parts and _read_by_heads(model) != _read_by_heads(other):
            raise InputError(f"The heads of {source} read other features than the earlier ones.")
        for view in theirs.views:
            if view not in ours.views:
                model.add_view(view, source=view in theirs.sources)
                ours[view] = theirs[view]
            elif not _is_same_view(view, ours, theirs):
                raise InputError(f"{source} has another view named {view!r}. Rename one first.")
    return model
