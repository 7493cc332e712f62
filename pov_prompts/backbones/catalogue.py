"""From a name, a folder or a file to a video model and its preprocessing."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from pov_prompts._utils.errors import InputError, brief
from pov_prompts._utils.extras import naming_extras
from pov_prompts._utils.files import read_json
from pov_prompts._utils.hub import Source
from pov_prompts._utils.tensors import read_tensors
from pov_prompts.backbones import (
    pytorchvideo_models,
    slowfast,
    timm_models,
    torchvision_models,
    transformers_models,
)
from pov_prompts.backbones.family import MAX_POOLED_TOKENS, Built, check_tokens
from pov_prompts.backbones.origin import Base
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.backbones.weights.budget import weights_for
from pov_prompts.backbones.weights.install import install
from pov_prompts.hosts import host_of
from pov_prompts.hosts.pooling.host import MViTHost

TINY = "mvit-tiny"
_LIBRARIES = {
    "torchvision": torchvision_models.build,
    "pytorchvideo": pytorchvideo_models.build,
    "timm": timm_models.build,
}
Statistics = tuple[Sequence[float], Sequence[float]]


@naming_extras()
def build(name: str, *, pretrained: bool, framewise: bool = False) -> Built:
    if name == TINY:
        return torchvision_models.build_tiny()
    library, _, variant = name.partition("/")
    if library not in _LIBRARIES:
        raise InputError(
            f"Unknown backbone {name!r}. Give {TINY!r}, a name that starts with torchvision/, "
            "pytorchvideo/ or timm/, a Hub repository, a folder, or a PySlowFast checkpoint."
        )
    try:
        if library == "timm":
            return timm_models.build(variant, pretrained, framewise)
        return _LIBRARIES[library](variant, pretrained)
    except OSError as error:
        raise InputError(
            f"Could not download the weights of {name}: {error}. {TINY!r} needs no download."
        ) from error


def refit(built: Built, preprocessing: Preprocessing) -> None:
    built.resize(built.model, (preprocessing.num_frames, *preprocessing.size))
    built.preprocessing = preprocessing
    if isinstance(host := host_of(built.model), MViTHost):
        check_tokens(host.grid, MAX_POOLED_TOKENS)


def base_at(built: Built, source: Source) -> Base:
    """Describe how to rebuild this backbone. A Hub source is recorded, but never a local path."""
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


def stated_config(source: Source) -> dict[str, Any]:
    """The `config.json` of a folder or repository; empty for a library's name or a checkpoint."""
    is_file = source.is_local and Path(source.location).is_file()
    return {} if is_file or _is_library_name(source) else read_json(source.file("config.json"))


@naming_extras()
def published(source: Source, statistics: Statistics | None, framewise: bool) -> tuple[Built, Base]:
    """Load a backbone published by another library or project, as opposed to a saved run."""
    name = source.location
    if _is_library_name(source):
        built = build(name, pretrained=True, framewise=framewise)
        return built, Base(
            built.architecture, built.options, None if name == TINY else built.architecture
        )
    if source.is_local and Path(name).is_file():
        built = slowfast.read(Path(name))
    elif timm_models.is_stock_dinov2(config := stated_config(source)):
        built = timm_models.from_dinov2(
            config, read_tensors(source.file("model.safetensors")), framewise
        )
    elif (kind := str(config.get("model_type"))) in transformers_models.MODEL_TYPES:
        built = transformers_models.read(source, kind, statistics)
    else:
        raise InputError(
            f"{name} holds a {brief(kind)!r} model. A folder or repository must hold a pov-prompts "
            f"run, or one of transformers' {', '.join(transformers_models.MODEL_TYPES)}. Load any "
            "other model yourself, and wrap it with num_tokens=0."
        )
    return built, base_at(built, source)


@naming_extras()
def with_weights(base: Base, preprocessing: Preprocessing, tensors: Mapping[str, Tensor]) -> Built:
    """The architecture that `base` names, filled with `tensors`."""
    library, _, variant = base.architecture.partition("/")
    with weights_for(sum(tensor.numel() for tensor in tensors.values())):
        if library == "transformers":
            built = transformers_models.build(variant, base.options)
        else:
            built = build(
                base.architecture, pretrained=False, framewise="framewise" in base.options
            )
    refit(built, preprocessing)
    install(built.model, tensors, complete=True)
    return built
