"""From a name, a folder or a file to a video model and its preprocessing."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from pov_prompts.adapters.config import AdapterConfig, Base
from pov_prompts.adapters.folder import BACKBONE, CONFIG, Adapter, read_tensors
from pov_prompts.adapters.hub import Source
from pov_prompts.backbones import (
    pytorchvideo_models,
    slowfast,
    timm_models,
    torchvision_models,
    transformers_models,
)
from pov_prompts.backbones.family import MAX_POOLED_TOKENS, Built, check_tokens
from pov_prompts.errors import InputError
from pov_prompts.files import PathLike, read_json
from pov_prompts.hosts import host_of
from pov_prompts.hosts.mvit import MViTHost
from pov_prompts.preprocessing import Preprocessing
from pov_prompts.weights.budget import weights_for
from pov_prompts.weights.install import count_classes, install, new_classifier
from pov_prompts.weights.lora import merge_lora
from pov_prompts.weights.names import named_weights
from pov_prompts.weights.origin import ATTRIBUTE, Origin
from pov_prompts.weights.snapshot import Snapshot

TINY = "mvit-tiny"
_LIBRARIES = {
    "torchvision": torchvision_models.build,
    "pytorchvideo": pytorchvideo_models.build,
    "timm": timm_models.build,
}
Statistics = tuple[Sequence[float], Sequence[float]]


def _build(name: str, *, pretrained: bool) -> Built:
    if name == TINY:
        return torchvision_models.build_tiny()
    library, _, variant = name.partition("/")
    if library not in _LIBRARIES:
        raise InputError(
            f"Unknown backbone {name!r}. Give {TINY!r}, a name that starts with torchvision/, "
            "pytorchvideo/ or timm/, a Hub repository, a folder, or a PySlowFast checkpoint."
        )
    try:
        return _LIBRARIES[library](variant, pretrained)
    except OSError as error:
        raise InputError(
            f"Could not download the weights of {name}: {error}. {TINY!r} needs no download."
        ) from error


def _fit(built: Built, preprocessing: Preprocessing) -> None:
    built.resize(built.model, (preprocessing.num_frames, *preprocessing.size))
    built.preprocessing = preprocessing
    if isinstance(host := host_of(built.model), MViTHost):
        check_tokens(host.grid, MAX_POOLED_TOKENS)


def _base_at(built: Built, source: Source) -> Base:
    """Name the source as the base if it is one that others can download."""
    base = Base(built.architecture, built.options)
    if source.is_local:
        return base
    return replace(
        base, weights=source.location, revision=source.revision, subfolder=source.subfolder
    )


def _is_library_name(source: Source) -> bool:
    name = source.location
    exists = not source.remote and Path(name).exists()
    return not exists and (name.partition("/")[0] in _LIBRARIES or "/" not in name)


def _is_run(source: Source) -> bool:
    is_file = source.is_local and Path(source.location).is_file()
    return not (is_file or _is_library_name(source)) and "format_version" in read_json(
        source.file(CONFIG)
    )


def _published(source: Source, statistics: Statistics | None) -> tuple[Built, Base]:
    """A backbone that some other library or project made."""
    name = source.location
    if _is_library_name(source):
        built = _build(name, pretrained=True)
        return built, Base(built.architecture, weights=None if name == TINY else built.architecture)
    if source.is_local and Path(name).is_file():
        built = slowfast.read(Path(name))
    elif (kind := (config := read_json(source.file(CONFIG))).get("model_type")) == "dinov2":
        built = timm_models.from_dinov2(config, read_tensors(source.file("model.safetensors")))
    elif kind in transformers_models.MODEL_TYPES:
        built = transformers_models.read(source, statistics)
    else:
        raise InputError(
            f"{name} holds a {kind!r} model. A folder or repository must hold a pov-prompts run, "
            "a VideoMAE, a ViViT or a DINOv2."
        )
    return built, _base_at(built, source)


def _stored(config: AdapterConfig, source: Source) -> tuple[Built, Base]:
    """The backbone that an adapter was trained on."""
    base, preprocessing = config.base, config.preprocessing
    if base is None or preprocessing is None:
        raise InputError(
            f"{source.location} was made on a model that did not come from load_backbone. Build "
            "that model, and use load_view_prompts(backbone, ...)."
        )
    if base.weights is not None:
        place = {"location": base.weights, "revision": base.revision, "subfolder": base.subfolder}
        source = replace(source, remote=True, **place)  # type: ignore[arg-type]
        if not _is_run(source):
            built, _ = _published(source, (preprocessing.mean, preprocessing.std))
            _fit(built, preprocessing)
            return built, base
    tensors = read_tensors(source.file(BACKBONE))
    library, _, variant = base.architecture.partition("/")
    with weights_for(sum(tensor.numel() for tensor in tensors.values())):
        if library == "transformers":
            built = transformers_models.build(variant, base.options)
        else:
            built = _build(base.architecture, pretrained=False)
    _fit(built, preprocessing)
    install(built.model, tensors, complete=True)
    return built, _base_at(built, source)


def _snapshot(built: Built) -> Snapshot:
    return Snapshot.of(named_weights(built.model))


def _finish(built: Built, base: Base, snapshot: Snapshot) -> nn.Module:
    setattr(built.model, ATTRIBUTE, Origin(base, built.preprocessing, built.classes, snapshot))
    return built.model.requires_grad_(True).eval()


def load_base(config: AdapterConfig, source: Source) -> nn.Module:
    """The backbone that the adapter at `source` was trained on, without the adapter."""
    built, base = _stored(config, source)
    return _finish(built, base, _snapshot(built))


def load_backbone(
    name: PathLike,
    *,
    num_frames: int | None = None,
    size: int | tuple[int, int] | None = None,
    num_classes: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    pretrained: bool = True,
    **hub_options: Any,
) -> tuple[nn.Module, Preprocessing]:
    """Get a video model, in eval mode, and the preprocessing that belongs to it.

    Args:
        name: `mvit-tiny`; `torchvision/...`, `pytorchvideo/...` or `timm/...`; a folder or Hub
            repository with a run, a VideoMAE, a ViViT or a DINOv2; or a PySlowFast checkpoint.
        num_frames: By default the model's own. Position tables are resized to fit.
        size: Height and width; likewise.
        num_classes: If the head has another size, a new one takes its place.
        mean: For pixels scaled to 0-1. Needed only if the source does not state it.
        std: Likewise.
        pretrained: False gives a library's architecture with random weights.
        **hub_options: `revision`, `token`, `subfolder` and `local_files_only`.
    """
    if (mean is None) != (std is None):
        raise InputError("Give both mean and std, or neither.")
    statistics = None if mean is None or std is None else (mean, std)
    source, snapshot = Source(os.fspath(name).removeprefix("transformers/"), **hub_options), None
    if not pretrained:
        built = _build(source.location, pretrained=False)
        base = Base(built.architecture)
    elif _is_run(source):
        adapter = Adapter.read(source)
        built, base = _stored(adapter.config, source)
        built.classes, snapshot = adapter.config.classes, _snapshot(built)
        install(built.model, adapter.group("backbone"), adapter.config.lora)
        merge_lora(built.model)
    else:
        built, base = _published(source, statistics)

    size, own = (size, size) if isinstance(size, int) else size, built.preprocessing
    asked: dict[str, Any] = {"num_frames": num_frames, "size": size, "mean": mean, "std": std}
    _fit(built, replace(own, **{key: value for key, value in asked.items() if value is not None}))
    if snapshot and built.preprocessing != own:  # A run's base cannot give the refitted weights.
        base, snapshot = Base(built.architecture, built.options), None
    snapshot, host = snapshot or _snapshot(built), host_of(built.model)
    if num_classes is not None and num_classes != count_classes(host):
        new_classifier(host, num_classes)
        built.classes = None
    return _finish(built, base, snapshot), built.preprocessing
