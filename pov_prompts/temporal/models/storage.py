"""Loading a long-video model from a folder or the Hub, and the functions that store one."""

from contextlib import suppress
from typing import Any

import torch

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import InputError, brief, listed
from pov_prompts._utils.files import MAX_CONFIG_BYTES, PathLike, read_json
from pov_prompts._utils.hub import Source
from pov_prompts._utils.tensors import read_tensors
from pov_prompts._utils.typed import check_fields
from pov_prompts.temporal.config import Config
from pov_prompts.temporal.models.folder import CONFIG, FORMAT_VERSION, LABEL, WEIGHTS
from pov_prompts.temporal.models.model import TemporalModel


@cpu_by_default()
def load(location: PathLike, **hub: Any) -> TemporalModel:
    """Load from a folder or a Hub repository, which takes `revision`, `token` and `subfolder`."""
    source = Source(str(location), **hub)
    config_path, weights_path = source.file(CONFIG), source.file(WEIGHTS)
    # The Hub counts a download when this file is requested. Format 1 lacks it.
    with suppress(InputError):
        source.file(LABEL)
    try:
        document = read_json(config_path, MAX_CONFIG_BYTES)
        if (version := document["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise InputError(f"its format, {version}, needs another version of pov-prompts.")
        check_fields(Config, dict(document["model"]))
        with torch.device("meta"):
            model = TemporalModel(Config(**document["model"]))
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{location} does not hold a sound temporal model: {brief(error)}"
        ) from error
    tensors, expected = read_tensors(weights_path, allow_empty=True), model.state_dict()
    wanted, given = ({(k, v.shape, v.dtype) for k, v in d.items()} for d in (expected, tensors))
    if wrong := sorted({name for name, *_ in wanted ^ given}):
        raise InputError(f"{weights_path} does not fit its config: see {listed(wrong)}.")
    model.load_state_dict({name: tensor.clone() for name, tensor in tensors.items()}, assign=True)
    return model.eval()


def save(model: TemporalModel, folder: PathLike, **options: Any) -> None:
    """The same as `model.save_pretrained(folder, ...)`."""
    model.save_pretrained(folder, **options)


def push_to_hub(model: TemporalModel, repo_id: str, **options: Any) -> str:
    """The same as `model.push_to_hub(repo_id, ...)`."""
    return model.push_to_hub(repo_id, **options)
