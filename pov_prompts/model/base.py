"""The backbone that a stored adapter names as its base."""

from dataclasses import replace

from torch import nn

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.hub import Source
from pov_prompts._utils.tensors import read_tensors
from pov_prompts.adapters.config import AdapterConfig
from pov_prompts.adapters.folder import BACKBONE
from pov_prompts.backbones import catalogue
from pov_prompts.backbones.family import Built
from pov_prompts.hosts.registry import host_type_of, without_peft
from pov_prompts.model.twins import twin_of


def holds_adapter(source: Source) -> bool:
    return "format_version" in catalogue.stated_config(source)


def pooling_as_stored(backbone: nn.Module, config: AdapterConfig) -> nn.Module:
    """`backbone`, or a twin of a VideoMAE that pools its tokens as it did for this adapter.

    A VideoMAE can use the mean token or the first patch with the same weights, so the weights'
    fingerprint cannot tell which of the two the adapter was trained with.
    """
    hosts = {"VideoMAE": None, "PretrainingVideoMAE": nn.Identity()}
    stated = getattr(without_peft(backbone), "config", None)
    if config.host not in hosts or getattr(stated, "use_mean_pooling", True):
        return backbone
    if host_type_of(backbone).__name__ != config.host:
        backbone = twin_of(backbone)
        without_peft(backbone).fc_norm = hosts[config.host]  # type: ignore[assignment]
    return backbone


def stored_base(config: AdapterConfig, source: Source) -> Built:
    """The backbone that the adapter at `source` was trained on, without the adapter."""
    base, preprocessing = config.base, config.preprocessing
    if base is None or preprocessing is None:
        raise InputError(
            f"{source.location} was made on a model that did not come from load_backbone. Build "
            "that model, and use load_view_prompts(backbone, ...)."
        )
    if base.weights is not None:
        place = {"location": base.weights, "revision": base.revision, "subfolder": base.subfolder}
        source = replace(source, remote=True, **place)  # type: ignore[arg-type]
    if base.weights is None or holds_adapter(source):
        built = catalogue.with_weights(base, preprocessing, read_tensors(source.file(BACKBONE)))
        base = catalogue.base_at(built, source)
    else:
        built, _ = catalogue.published(
            source, (preprocessing.mean, preprocessing.std), "framewise" in base.options
        )
        catalogue.refit(built, preprocessing)
    built.note_origin(base)
    return built
