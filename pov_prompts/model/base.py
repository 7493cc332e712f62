"""The backbone that a stored adapter names as its base."""

from dataclasses import replace

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.hub import Source
from pov_prompts._utils.tensors import read_tensors
from pov_prompts.adapters.config import AdapterConfig
from pov_prompts.adapters.folder import BACKBONE
from pov_prompts.backbones import catalogue
from pov_prompts.backbones.family import Built


def holds_adapter(source: Source) -> bool:
    return "format_version" in catalogue.stated_config(source)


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
