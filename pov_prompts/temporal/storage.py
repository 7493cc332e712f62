"""A temporal model, with its backpack, in a folder or on the Hub."""

import json
import tempfile
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypedDict

import torch
from huggingface_hub.dataclasses import validate_typed_dict
from huggingface_hub.errors import StrictDataclassError

from pov_prompts._utils.errors import InputError, brief, listed
from pov_prompts._utils.files import MAX_CONFIG_BYTES, PathLike, new_files, read_json
from pov_prompts._utils.hub import Source, upload
from pov_prompts._utils.tensors import read_tensors, write_tensors
from pov_prompts.temporal.config import Config
from pov_prompts.temporal.model import TemporalModel

FORMAT_VERSION = 1
WEIGHTS, CARD, CONFIG = FILES = ("temporal_model.safetensors", "README.md", "temporal_config.json")

_KINDS = {item.name: float | int if item.type is float else item.type for item in fields(Config)}
_Stored = TypedDict("_Stored", _KINDS, total=False)  # type: ignore[misc]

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


def save(
    model: TemporalModel,
    folder: PathLike,
    *,
    training: dict[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Write the weights, the config and a model card. `training` is kept as a record."""
    config = model.config
    document = {"format_version": FORMAT_VERSION, "model": asdict(config), "training": training}
    card = _CARD.format(config=config, actions=len(config.actions), tasks=", ".join(config.tasks))
    with new_files(folder, FILES, overwrite=overwrite) as staging:
        write_tensors(model.state_dict(), staging / WEIGHTS, allow_empty=True)
        (staging / CARD).write_text(card, encoding="utf-8")
        (staging / CONFIG).write_text(json.dumps(document, indent=2), encoding="utf-8")


def load(location: PathLike, **hub: Any) -> TemporalModel:
    """Load from a folder or a Hub repository, which takes `revision`, `token` and `subfolder`."""
    source = Source(str(location), **hub)
    config_path, weights_path = source.file(CONFIG), source.file(WEIGHTS)
    try:
        document = read_json(config_path, MAX_CONFIG_BYTES)
        if (version := document["format_version"]) != FORMAT_VERSION:
            raise InputError(f"its format, {version}, needs another version of pov-prompts.")
        validate_typed_dict(_Stored, document["model"])  # type: ignore[type-var]
        with torch.device("meta"):
            model = TemporalModel(Config(**document["model"]))
    except (ValueError, LookupError, TypeError, RuntimeError, StrictDataclassError) as error:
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
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder)
        return upload([Path(folder, name) for name in FILES], repo_id, **options)
