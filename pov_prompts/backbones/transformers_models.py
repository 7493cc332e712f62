"""transformers' video models, and its image towers run frame by frame."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError, brief, listed
from pov_prompts._utils.hub import Source
from pov_prompts.backbones.family import Built
from pov_prompts.backbones.framewise import framewise
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.backbones.processors import crop_of, statistics_of
from pov_prompts.backbones.transformers_sizes import resize
from pov_prompts.hosts import host_of

_VIDEO_MODELS = {
    "videomae": "VideoMAEForVideoClassification",
    "vivit": "VivitForVideoClassification",
    "timesformer": "TimesformerForVideoClassification",
    "vjepa2": "VJEPA2ForVideoClassification",
}
MODEL_TYPES = _VIDEO_MODELS | {
    "vit": "ViTModel",
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "dinov3_vit": "DINOv3ViTModel",
    "clip": "CLIPVisionModel",
    "clip_vision_model": "CLIPVisionModel",
    "siglip": "SiglipVisionModel",
    "siglip_vision_model": "SiglipVisionModel",
}
"""The class that is loaded for each `model_type`."""
MAX_LAYERS = 256
MAX_WEIGHTS = 10**10
MAX_POSITION_VALUES = 2**26

# Only these reach transformers from an adapter's config: other keys can name code to fetch and run.
_OPTIONS = {
    *("hidden_size", "intermediate_size", "mlp_ratio", "num_attention_heads", "num_hidden_layers"),
    *("image_size", "crop_size", "num_frames", "frames_per_clip", "patch_size", "tubelet_size"),
    *("hidden_act", "layer_norm_eps", "use_swiglu_ffn", "use_gated_mlp", "attention_type"),
    *("qkv_bias", "qv_bias", "query_bias", "key_bias", "value_bias", "proj_bias", "mlp_bias"),
    *("num_register_tokens", "rope_theta", "pos_embed_shift", "pos_embed_jitter"),
    *("pos_embed_rescale", "use_mean_pooling", "num_pooler_layers", "mean_feature"),
    *("attention_probs_dropout_prob", "attention_dropout", "hidden_dropout_prob", "drop_path_rate"),
}
_MAY_BE_ABSENT = ("classifier.", "fc_norm.", "pooler.", "vjepa2.predictor.")


class TokenMean(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.mean(1)


def _built(model: Any, statistics: tuple[Any, Any], classes: list[str] | None) -> Built:
    config, architecture = model.config, f"transformers/{model.config.model_type}"
    options = {key: value for key, value in config.to_dict().items() if key in _OPTIONS}
    if config.model_type not in _VIDEO_MODELS:
        patch = int(torch.tensor(config.patch_size).max())
        return framewise(model, architecture, statistics, patch, None, options)
    # A model that was only pretrained has no trained pooler, so its tokens are averaged.
    if config.model_type == "vjepa2":
        model.vjepa2.predictor = None
        model.pooler = TokenMean() if options.get("mean_feature") else model.pooler
    elif options.get("mean_feature") and model.fc_norm is None:
        model.fc_norm = nn.Identity()
    frames, _, height, width = host_of(model).input_shape
    preprocessing = Preprocessing(frames, (height, width), *statistics, "BTCHW")
    return Built(model, architecture, preprocessing, resize, classes, options)


def build(model_type: str, options: Mapping[str, Any]) -> Built:
    """Build the architecture with random weights, ready for stored weights to be loaded."""
    import transformers

    problem = f"Cannot build a transformers {model_type!r} with {listed(options)}"
    options = {key: value for key, value in options.items() if key != "framewise"}
    if model_type not in MODEL_TYPES or not options.keys() <= _OPTIONS:
        raise InputError(f"{problem}.")
    model_class = getattr(transformers, MODEL_TYPES[model_type])
    if model_type == "videomae":  # Releases 4 and 5 each know one of these names.
        bias = options.get("qkv_bias", options.get("qv_bias", True))
        options |= {"qkv_bias": bias, "qv_bias": bias}
    elif model_type == "vjepa2":  # The predictor is dropped, so make the smallest.
        options |= {"pred_num_hidden_layers": 1}
    try:
        config = model_class.config_class(**options)
        _check_size(config)
        return _built(model_class(config), ((0.5,) * 3, (0.5,) * 3), None)
    except Exception as error:  # transformers 5 has no specific error for a bad option.
        raise InputError(f"{problem}: {brief(error)}") from error


def _check_size(config: Any) -> None:
    """Refuse oversized models before allocating them, since the config is untrusted."""
    stated, width = config.to_dict(), config.hidden_size
    if not isinstance(width, int):
        raise InputError(f"hidden_size: expected int, but got {width!r}.")
    side = int(torch.tensor(stated.get("image_size") or stated["crop_size"]).max())
    frames = stated.get("num_frames", 1)
    Preprocessing(frames, (side, side), (0, 0, 0), (1, 1, 1))  # Raises past the limits.
    layers = config.num_hidden_layers + max(0, stated.get("num_pooler_layers", 0))
    inner = max(stated.get("intermediate_size", 0), float(stated.get("mlp_ratio", 0)) * width)
    if layers > MAX_LAYERS or layers * width * (4 * width + 2 * inner) > MAX_WEIGHTS:
        raise InputError(f"The backbone is over {MAX_LAYERS} layers or {MAX_WEIGHTS:,} weights.")
    patch = stated.get("patch_size") or config.tubelet_size[1:]
    cells = (side // int(torch.tensor(patch).min())) ** 2 + stated.get("num_register_tokens", 0)
    steps = frames // int(torch.tensor(stated.get("tubelet_size", 1)).view(-1)[0])
    if max(1, steps) * cells * width > MAX_POSITION_VALUES:
        raise InputError(f"Its table of positions is over {MAX_POSITION_VALUES:,} values.")


def read(source: Source, model_type: str, statistics: tuple[Any, Any] | None) -> Built:
    import transformers

    statistics = statistics or statistics_of(source)
    model, report = getattr(transformers, MODEL_TYPES[model_type]).from_pretrained(
        source.location,
        revision=source.revision,
        token=source.token,
        subfolder=source.subfolder or "",
        local_files_only=source.local_files_only,
        dtype=torch.float32,
        attn_implementation="eager" if model_type == "timesformer" else "sdpa",
        trust_remote_code=False,
        weights_only=True,
        output_loading_info=True,
    )
    absent = set(report["missing_keys"])
    if missing := sorted(key for key in absent if not key.startswith(_MAY_BE_ABSENT)):
        raise InputError(f"{source.location} lacks the weights {listed(missing)}.")
    classes = None
    # Drop the random classifier, which a later load could not reproduce.
    if "classifier.weight" in absent:
        model.classifier = nn.Identity()
    elif model_type in _VIDEO_MODELS:
        classes = [name for _, name in sorted(model.config.id2label.items())]
    reads_a_patch = classes is None and not getattr(model.config, "use_mean_pooling", True)
    if reads_a_patch or "pooler.query_tokens" in absent:
        model.config.mean_feature = True
    built = _built(model, statistics, classes)
    if classes:
        built.preprocessing = replace(built.preprocessing, crop=crop_of(source))
    return built
