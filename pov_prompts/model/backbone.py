"""`load_backbone`: a video model from a library, a folder, the Hub or an earlier run."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import PathLike
from pov_prompts._utils.hub import Source
from pov_prompts.backbones import catalogue
from pov_prompts.backbones.framewise import DEFAULT_PATCHES, shaped
from pov_prompts.backbones.origin import Base, origin_of
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.backbones.weights.install import count_classes, new_classifier
from pov_prompts.backbones.weights.names import named_weights
from pov_prompts.backbones.weights.snapshot import Snapshot
from pov_prompts.hosts import host_of
from pov_prompts.model.base import holds_adapter
from pov_prompts.model.claim import unmark
from pov_prompts.model.load import load_with_base


def load_backbone(
    name: PathLike,
    *,
    num_frames: int | None = None,
    size: int | tuple[int, int] | None = None,
    num_classes: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    pretrained: bool = True,
    framewise: bool = False,
    aspect: float | None = None,
    **hub_options: Any,
) -> tuple[nn.Module, Preprocessing]:
    """Get a video model, in eval mode, and the preprocessing that belongs to it.

    Args:
        name: `mvit-tiny`; `torchvision/...`, `pytorchvideo/...` or `timm/...`; a folder or Hub
            repository with a run or a transformers model; or a PySlowFast checkpoint.
        num_frames: By default the model's own. Position tables are resized to fit.
        size: Height and width; likewise.
        num_classes: If the head has another size, or is random, it is replaced by a new one, which
            trains after wrapping.
        mean: For pixels scaled to 0-1. Needed only if the source does not state it.
        std: Likewise.
        pretrained: False gives a library's architecture with random weights.
        framewise: Run an image ViT on each frame, followed by a temporal head, instead of inflating
            it. That suits a frozen backbone. It has no effect on video models or MViTs.
            transformers' image models always run this way, except the small, base and large DINOv2.
        aspect: The footage's height divided by its width. With no `size`, a new frame-by-frame
            model takes frames of about that shape.
        **hub_options: `revision`, `token`, `subfolder` and `local_files_only`.
    """
    if (mean is None) != (std is None):
        raise InputError("Give both mean and std, or neither.")
    statistics = None if mean is None or std is None else (mean, std)
    source, snapshot = Source(os.fspath(name).removeprefix("transformers/"), **hub_options), None
    if not pretrained:
        built = catalogue.build(source.location, pretrained=False, framewise=framewise)
        base = Base(built.architecture, built.options)
    elif holds_adapter(source):
        run, built = load_with_base(source)
        run.merge_lora()
        built.model, built.classes, origin = run.backbone, run.classes, origin_of(run.backbone)
        assert origin is not None
        unmark(built.model)  # The run's wrapper is discarded, so the backbone is free to wrap.
        base, snapshot = origin.base, origin.snapshot
    else:
        built, base = catalogue.published(source, statistics, framewise)

    size, own = (size, size) if isinstance(size, int) else size, built.preprocessing
    if aspect and not (size or snapshot) and built.options.get("framewise"):
        size = shaped(own.size[0] // DEFAULT_PATCHES, aspect)
    asked: dict[str, Any] = {"num_frames": num_frames, "size": size, "mean": mean, "std": std}
    catalogue.refit(built, replace(own, **{k: v for k, v in asked.items() if v is not None}))
    # The resized weights no longer match the run's base, so they must be saved whole.
    if snapshot and built.preprocessing != own:
        base, snapshot = Base(built.architecture, built.options), None
    snapshot, host = snapshot or Snapshot.of(named_weights(built.model)), host_of(built.model)
    is_random = not pretrained or source.location == catalogue.TINY
    if num_classes is not None and (is_random or num_classes != count_classes(host)):
        new_classifier(host, num_classes)
        built.classes, built.preprocessing = None, built.preprocessing.for_a_new_head()
    built.note_origin(base, snapshot)
    return built.model, built.preprocessing
