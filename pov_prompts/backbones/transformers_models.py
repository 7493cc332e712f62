"""transformers' VideoMAE and ViViT."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch

from pov_prompts._utils.errors import InputError, brief, listed
from pov_prompts._utils.files import read_json
from pov_prompts._utils.hub import Source
from pov_prompts.backbones.family import (
    MAX_CLIP_TOKENS,
    Built,
    check_tokens,
    resize_parameter,
    resize_table,
    tubelet_grid,
)
from pov_prompts.backbones.preprocessing import Preprocessing

MODEL_TYPES = ("videomae", "vivit")
MAX_LAYERS = 256
MAX_WEIGHTS = 5 * 10**9
MAX_POSITION_VALUES = 2**26

# Only these reach transformers from an adapter's config: other keys can name code to fetch and run.
_OPTIONS = {
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"),
    *("image_size", "num_frames", "patch_size", "tubelet_size"),
    *("hidden_act", "layer_norm_eps", "qkv_bias", "qv_bias", "use_mean_pooling"),
    *("attention_probs_dropout_prob", "hidden_dropout_prob"),
}


def _resize(model: Any, shape: tuple[int, int, int]) -> None:
    config, embeddings = model.config, model.base_model.embeddings
    stem = embeddings.patch_embeddings
    old = tubelet_grid((config.num_frames, *stem.image_size), stem.projection.kernel_size)
    new = tubelet_grid(shape, stem.projection.kernel_size)
    check_tokens(new, MAX_CLIP_TOKENS)
    if config.model_type == "vivit":
        resize_parameter(embeddings, "position_embeddings", old, new, prefix=1)
        embeddings.image_size = shape[1:]
    else:
        from transformers.models.videomae.modeling_videomae import get_sinusoid_encoding_table

        # This table is not stored, so it always derives from the size that the model was built at.
        native = (new[0], *vars(embeddings).setdefault("native_grid", old[1:]))
        table = get_sinusoid_encoding_table(prod(native), config.hidden_size)
        embeddings.position_embeddings = resize_table(table, native, new)
        embeddings.num_patches = prod(new)
    config.num_frames, stem.image_size, stem.num_patches = shape[0], shape[1:], prod(new)
    config.image_size = shape[1] if shape[1] == shape[2] else list(shape[1:])


def _built(model: Any, statistics: tuple[Any, Any], classes: list[str] | None) -> Built:
    config, (mean, std) = model.config, statistics
    size = model.base_model.embeddings.patch_embeddings.image_size
    preprocessing = Preprocessing(config.num_frames, size, mean, std, "BTCHW")
    options = {key: value for key, value in config.to_dict().items() if key in _OPTIONS}
    return Built(
        model, f"transformers/{config.model_type}", preprocessing, _resize, classes, options
    )


def build(model_type: str, options: Mapping[str, Any]) -> Built:
    """A model with random weights, for stored ones to go into."""
    problem = f"Cannot build a transformers {model_type!r} with {listed(options)}"
    if model_type not in MODEL_TYPES or not options.keys() <= _OPTIONS:
        raise InputError(f"{problem}.")
    try:
        return _built(_from_options(model_type, options), ((0.5,) * 3, (0.5,) * 3), None)
    except ImportError:
        raise
    except Exception as error:  # transformers 5 rejects an option with a plain Exception.
        raise InputError(f"{problem}: {brief(error)}") from error


def _from_options(model_type: str, options: Mapping[str, Any]) -> Any:
    from transformers import AutoConfig, AutoModelForVideoClassification

    config = AutoConfig.for_model(model_type, **options)
    side = int(torch.tensor(config.image_size).max())
    Preprocessing(config.num_frames, (side, side), (0, 0, 0), (1, 1, 1))  # Raises past the limits.
    layers, width = config.num_hidden_layers, config.hidden_size
    if (
        layers > MAX_LAYERS
        or layers * width * (4 * width + 2 * config.intermediate_size) > MAX_WEIGHTS
    ):
        raise InputError(f"The backbone is over {MAX_LAYERS} layers or {MAX_WEIGHTS:,} weights.")
    if model_type == "videomae":  # Its table of positions is computed, not stored.
        cells = (side // int(torch.tensor(config.patch_size).min())) ** 2
        if cells * (config.num_frames // config.tubelet_size) * width > MAX_POSITION_VALUES:
            raise InputError(f"Its table of positions is over {MAX_POSITION_VALUES:,} values.")
    return AutoModelForVideoClassification.from_config(config)


def _statistics(source: Source) -> tuple[list[float], list[float]]:
    """The processor's whole effect on pixels, as a mean and std for pixels scaled to 0-1."""
    try:
        settings = read_json(source.file("preprocessor_config.json"))
        mean, std = torch.tensor(
            [settings["image_mean"], settings["image_std"]], dtype=torch.double
        )
    except (InputError, KeyError) as error:
        raise InputError(
            f"{source.location} does not say how its pixels are normalised. Pass mean= and std= "
            "(--mean and --std)."
        ) from error
    if not settings.get("do_normalize", True):
        mean, std = 0 * mean, std / std
    # ViViT's processor first scales to 0-2, and with `offset` subtracts 1.
    vivit = "Vivit" in settings.get("image_processor_type", "")
    scale = 255 * settings.get("rescale_factor", 1 / 127.5 if vivit else 1 / 255)
    offset = float(settings.get("offset", vivit))
    return ((mean + offset) / scale).tolist(), (std / scale).tolist()


def read(source: Source, statistics: tuple[Any, Any] | None) -> Built:
    from transformers import AutoModelForVideoClassification

    statistics = statistics or _statistics(source)
    model, report = AutoModelForVideoClassification.from_pretrained(
        source.location,
        revision=source.revision,
        token=source.token,
        subfolder=source.subfolder or "",
        local_files_only=source.local_files_only,
        dtype=torch.float32,
        attn_implementation="sdpa",
        trust_remote_code=False,
        weights_only=True,
        output_loading_info=True,
    )
    missing = [
        key for key in report["missing_keys"] if not key.startswith(("classifier.", "fc_norm."))
    ]
    if missing:
        raise InputError(f"{source.location} lacks the weights {listed(sorted(missing))}.")
    if "classifier.weight" in report["missing_keys"]:  # A random one would never load again.
        model.classifier = torch.nn.Identity()
        return _built(model, statistics, None)
    return _built(model, statistics, [name for _, name in sorted(model.config.id2label.items())])
