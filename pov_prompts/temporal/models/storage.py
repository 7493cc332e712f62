"""A temporal model, with its backpack, in a folder or on the Hub."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import InputError, brief, listed
from pov_prompts._utils.files import (
    MAX_CONFIG_BYTES,
    PathLike,
    new_files,
    read_json,
    refuse_existing,
)
from pov_prompts._utils.hub import Source, upload
from pov_prompts._utils.tensors import read_tensors, write_tensors
from pov_prompts._utils.typed import check_fields
from pov_prompts.temporal.config import Config
from pov_prompts.temporal.models.model import TemporalModel

FORMAT_VERSION = 2
"""Version 1 lacks some of the config's keys, whose defaults give its behaviour."""

WEIGHTS, CARD, CONFIG = "temporal_model.safetensors", "README.md", "temporal_config.json"
LABEL = "config.json"  # The Hub counts a model's downloads by requests for this file.
FILES = (WEIGHTS, CARD, LABEL, CONFIG)
FOOTPRINT = "footprint.json"  # It stays in the local folder.

_LABEL = {"library_name": "pov-prompts", "model_type": "pov-prompts-temporal", "config": CONFIG}

_CARD = """---
library_name: pov-prompts
tags: [video, temporal, {config.system}]
---

# A {config.system} model over clip features

It takes features of {config.input_size} channels, from the extractor that it was trained with, and
knows {actions} actions. Tasks: {tasks}. Its backpack has {config.num_prototypes} prototypes a task.

```
pov-prompts temporal predict THIS_MODEL features.safetensors
pov-prompts temporal train segments.csv --backpack THIS_MODEL --tasks NEW_TASK --out new-model
```
"""


def _refuse_other_model(source: Source) -> None:
    """An adapter's config has the label's name, and the adapter is lost without it."""
    try:
        found = read_json(source.file(LABEL), MAX_CONFIG_BYTES)
    except InputError:
        return
    if found.get("model_type") != _LABEL["model_type"]:
        raise InputError(
            f"{source.location} holds the {LABEL} of an adapter or another model, which a "
            "long-video model never replaces. Choose another place."
        )


def check_place(folder: PathLike, *, overwrite: bool = False) -> None:
    """Raise, before any work is done, if `save` would refuse `folder`."""
    _refuse_other_model(Source(str(Path(folder).absolute())))
    refuse_existing(*(Path(folder, name) for name in (*FILES, FOOTPRINT)), overwrite=overwrite)


@cpu_by_default()
def save(
    model: TemporalModel,
    folder: PathLike,
    *,
    training: dict[str, Any] | None = None,
    footprint: Mapping[str, Sequence[str]] | None = None,
    overwrite: bool = False,
) -> None:
    """Write the weights, the config and a model card.

    `training` is kept as a record, and `footprint` for finding leaks.
    """
    check_place(folder, overwrite=overwrite)
    config = model.config
    document = {"format_version": FORMAT_VERSION, "model": asdict(config), "training": training}
    card = _CARD.format(config=config, actions=len(config.actions), tasks=", ".join(config.tasks))
    with new_files(folder, (FOOTPRINT, *FILES), overwrite=overwrite) as staging:
        write_tensors(model.state_dict(), staging / WEIGHTS, allow_empty=True)
        (staging / CARD).write_text(card, encoding="utf-8")
        (staging / LABEL).write_text(json.dumps(_LABEL, indent=2), encoding="utf-8")
        if footprint:
            (staging / FOOTPRINT).write_text(json.dumps(footprint, indent=1), encoding="utf-8")
        (staging / CONFIG).write_text(json.dumps(document, indent=2), encoding="utf-8")


@cpu_by_default()
def load(location: PathLike, **hub: Any) -> TemporalModel:
    """Load from a folder or a Hub repository, which takes `revision`, `token` and `subfolder`."""
    source = Source(str(location), **hub)
    config_path, weights_path = source.file(CONFIG), source.file(WEIGHTS)
    with suppress(InputError):  # Asking for it is what counts. Format 1 has none.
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


def push_to_hub(model: TemporalModel, repo_id: str, **options: Any) -> str:
    """Share a model and its backpack, privately unless `private=False`. Returns a URL."""
    place = {name: options[name] for name in ("revision", "token", "subfolder") if name in options}
    _refuse_other_model(Source(repo_id, remote=True, **place))
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder)
        return upload([Path(folder, name) for name in FILES], repo_id, **options)
