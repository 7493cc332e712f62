"""From a wrapped model to an adapter's files."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.tensors import write_tensors
from pov_prompts.adapters.card import Scores
from pov_prompts.adapters.config import AdapterConfig
from pov_prompts.adapters.folder import BACKBONE, Adapter
from pov_prompts.backbones.origin import origin_of
from pov_prompts.backbones.weights.lora import lora_scales
from pov_prompts.backbones.weights.names import is_lora, named_weights
from pov_prompts.backbones.weights.snapshot import Snapshot
from pov_prompts.method import stored_views
from pov_prompts.method.masking import MaskPrompts
from pov_prompts.method.prompts import JointPrompt, ViewPrompts
from pov_prompts.model.checks import check_weights
from pov_prompts.model.parts import ModelParts


def prompt_tensors(prompts: ViewPrompts, masks: MaskPrompts | None) -> dict[str, Tensor]:
    """The tensors that the wrapper adds to its backbone, under their names in an adapter."""
    groups = {"views": prompts, "masks": masks}
    return {
        f"{group}.{name}": tensor
        for group, module in groups.items()
        if module is not None
        for name, tensor in named_weights(module).items()
        if name != stored_views.KEY
    }


def write_model(model: ModelParts, folder: Path, scores: Scores | None) -> None:
    """Write the prompts, and each backbone tensor that trains or differs from the base.

    A backbone from `load_backbone` also goes whole into a file of its own if its base cannot be
    downloaded, or if most of it has changed; the adapter is then relative to that file.
    """
    prompts, masks = model.view_prompts, model.masks
    if type(prompts.joint) is not JointPrompt:
        raise InputError("An adapter can name only the built-in JointPrompt, not a subclass.")
    check_weights(model)
    lora = lora_scales(model.backbone)
    weights = named_weights(model.backbone)
    now, base_snapshot = Snapshot.of(weights), model.baseline.snapshot
    added = {name for name in weights if is_lora(name)}
    own = added | {name for name, tensor in weights.items() if tensor.requires_grad}
    names = base_snapshot.names | weights.keys()
    head = {name for name in names if name.startswith(f"{model.host.classifier_name}.")}
    if gone := sorted(name for name in names - weights.keys() - head if not is_lora(name)):
        raise InputError(
            f"The backbone no longer has {listed(gone, 3)}, so no adapter could be loaded on its "
            "base. Make any parametrisation or pruning permanent, and save before quantising."
        )
    own |= model.baseline.changed(weights, now, trained=own | head)

    origin = origin_of(model.backbone)
    base = origin.base if origin else None
    if base is not None:
        sizes = {name: tensor.numel() for name, tensor in weights.items()}
        if 2 * sum(sizes[name] for name in own - added) > sum(sizes.values()):
            base = replace(base, weights=None, revision=None, subfolder=None)
            own = added
        if base.weights is None:
            base_snapshot = now
            write_tensors({n: t for n, t in weights.items() if n not in added}, folder / BACKBONE)

    config = AdapterConfig(
        host=type(model.host).__name__,
        fingerprint=base_snapshot.fingerprint(
            without=own | set(filter(is_lora, base_snapshot.names))
        ),
        views=list(prompts.views),
        sources=list(prompts.sources),
        layers=list(prompts.widths),
        widths=list(prompts.widths.values()),
        num_tokens=prompts.num_tokens,
        joint=prompts.joint.mode,
        dropout=prompts.dropout.p,
        tokens_moved={
            name: moved
            for name, view in prompts.items()
            if (moved := view.tokens_moved) is not None
        },
        ranks=prompts.ranks,
        parts=prompts.parts,
        starter_rank=0 if prompts.starter is None else prompts.starter.rank,
        mask_size=None if masks is None else masks.size,
        mask_kind=None if masks is None else masks.kind,
        lora=lora,
        classes=model.classes,
        class_parts=model.class_parts,
        preprocessing=model.preprocessing,
        base=base,
        wiring=model.wiring,
    )
    tensors = prompt_tensors(prompts, masks) | {f"backbone.{name}": weights[name] for name in own}
    Adapter(config, tensors).write(folder, scores)
