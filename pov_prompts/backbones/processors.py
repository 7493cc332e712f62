"""The pixel statistics and the crop that a transformers processor's files state."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import read_json
from pov_prompts._utils.hub import Source

_FILES = ("video_preprocessor_config.json", "preprocessor_config.json", "processor_config.json")
_MALFORMED = (ArithmeticError, AttributeError, KeyError, RuntimeError, TypeError, ValueError)


def _effect(settings: dict[str, Any]) -> tuple[list[float], list[float]]:
    mean, std = torch.tensor([[0] * 3, [1] * 3], dtype=torch.double)
    if settings.get("do_normalize", True):
        mean[:], std[:] = (
            torch.tensor(settings[key], dtype=torch.double) for key in ("image_mean", "image_std")
        )
    # ViViT's processors first scale to 0-2, and with `offset` subtract 1.
    vivit = any(
        "Vivit" in settings.get(f"{kind}_processor_type", "") for kind in ("image", "video")
    )
    scale, offset = 255.0, 0.0
    if settings.get("do_rescale", True):
        scale *= settings.get("rescale_factor", 1 / 127.5 if vivit else 1 / 255)
        offset = float(settings.get("offset", vivit))
    return ((mean + offset) / scale).tolist(), (std / scale).tolist()


def _processors(source: Source) -> Iterator[Any]:
    """The settings in each of the source's processor files."""
    for name in _FILES:
        try:
            path = source.file(name)
        except InputError:
            continue
        stated = read_json(path)
        yield stated.get("video_processor") or stated.get("image_processor") or stated


def _shorter_side(size: Any) -> int:
    return min(filter(None, size.values())) if isinstance(size, dict) else size


def crop_of(source: Source) -> bool | float:
    """The processor's centre crop, as `Preprocessing.crop`."""
    for settings in _processors(source):
        with suppress(*_MALFORMED):
            if not settings.get("do_center_crop", True):
                return False
            share = _shorter_side(settings["crop_size"]) / _shorter_side(settings["size"])
            return share if 0.1 <= share < 1 else True
    return False


def statistics_of(source: Source) -> tuple[list[float], list[float]]:
    """The processor's rescaling and normalisation, as one mean and std for pixels in 0-1."""
    for settings in _processors(source):
        with suppress(*_MALFORMED):
            return _effect(settings)
    raise InputError(
        f"{source.location} does not say how its pixels are normalised. Pass mean= and std= "
        "(--mean and --std), for pixels scaled to 0-1."
    )
