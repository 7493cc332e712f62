"""The files of a long-video model: writing its config and tensors to a folder or the Hub."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import (
    MAX_CONFIG_BYTES,
    PathLike,
    new_files,
    read_json,
    refuse_existing,
)
from pov_prompts._utils.hub import Source, upload
from pov_prompts._utils.tensors import write_tensors
from pov_prompts.temporal.config import Config

FORMAT_VERSION = 2
"""Version 1 lacks some of the config's keys. Their defaults reproduce how it behaved."""

WEIGHTS, CARD, CONFIG = "temporal_model.safetensors", "README.md", "temporal_config.json"
LABEL = "config.json"  # The Hub counts a model's downloads by requests for this file.
FILES = (WEIGHTS, CARD, LABEL, CONFIG)
FOOTPRINT = "footprint.json"  # Hashes of the training videos. It is never uploaded.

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
    """Adapters have a `config.json` too, and overwriting it would make the adapter unloadable."""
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
    """Raise, before any work is done, if `write_folder` would refuse `folder`."""
    _refuse_other_model(Source(str(Path(folder).absolute())))
    refuse_existing(*(Path(folder, name) for name in (*FILES, FOOTPRINT)), overwrite=overwrite)


@cpu_by_default()
def write_folder(
    config: Config,
    tensors: dict[str, Tensor],
    folder: PathLike,
    *,
    training: dict[str, Any] | None = None,
    footprint: Mapping[str, Sequence[str]] | None = None,
    overwrite: bool = False,
) -> None:
    """Write all of a model's files or, on any failure, none."""
    check_place(folder, overwrite=overwrite)
    document = {"format_version": FORMAT_VERSION, "model": asdict(config), "training": training}
    card = _CARD.format(config=config, actions=len(config.actions), tasks=", ".join(config.tasks))
    with new_files(folder, (FOOTPRINT, *FILES), overwrite=overwrite) as staging:
        write_tensors(tensors, staging / WEIGHTS, allow_empty=True)
        (staging / CARD).write_text(card, encoding="utf-8")
        (staging / LABEL).write_text(json.dumps(_LABEL, indent=2), encoding="utf-8")
        if footprint:
            (staging / FOOTPRINT).write_text(json.dumps(footprint, indent=1), encoding="utf-8")
        (staging / CONFIG).write_text(json.dumps(document, indent=2), encoding="utf-8")


def push_files(config: Config, tensors: dict[str, Tensor], repo_id: str, **options: Any) -> str:
    """Upload a model's files in one commit, and return its URL. `options` go to `upload`."""
    place = {name: options[name] for name in ("revision", "token", "subfolder") if name in options}
    _refuse_other_model(Source(repo_id, remote=True, **place))
    with tempfile.TemporaryDirectory() as folder:
        write_folder(config, tensors, folder)
        return upload([Path(folder, name) for name in FILES], repo_id, **options)
