"""An adapter's files: tensors and a config, to and from a folder or a Hub repository."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pov_prompts.adapters.card import Scores, model_card
from pov_prompts.adapters.config import AdapterConfig
from pov_prompts.adapters.hub import Source
from pov_prompts.errors import InputError, brief
from pov_prompts.files import MAX_CONFIG_BYTES, check_size

CONFIG = "config.json"
TENSORS = "adapter_model.safetensors"
BACKBONE = "backbone.safetensors"
CARD = "README.md"
FILES = (BACKBONE, TENSORS, CARD, CONFIG)  # In the order of writing.

_NUMBER_TYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)


def read_tensors(path: Path, *, allow_empty: bool = False) -> dict[str, Tensor]:
    try:
        tensors = load_file(path)
    except (RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a whole safetensors file: {brief(error)}") from error
    _check_values(tensors, f"{path} cannot be loaded", allow_empty)
    return tensors


def write_tensors(tensors: Mapping[str, Tensor], path: Path, *, allow_empty: bool = False) -> None:
    _check_values(tensors, "Nothing was saved", allow_empty)
    save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, path)


def _check_values(tensors: Mapping[str, Tensor], problem: str, allow_empty: bool) -> None:
    if not tensors:
        raise InputError(f"{problem}: there are no tensors.")
    for name, tensor in tensors.items():
        if tensor.numel() == 0 and not allow_empty:
            raise InputError(f"{problem}: {name} is empty. If it is sharded, gather it first.")
        if tensor.dtype not in _NUMBER_TYPES:
            raise InputError(f"{problem}: {name} is of {tensor.dtype}, which is not supported.")
        if not tensor.float().isfinite().all():
            raise InputError(f"{problem}: {name} has values that are not finite.")


def read_config(source: Source) -> AdapterConfig:
    path = source.file(CONFIG)
    check_size(path, MAX_CONFIG_BYTES)
    try:
        return AdapterConfig.from_json(path.read_bytes())
    except InputError as error:
        raise InputError(f"{path} is not a usable adapter config: {error}") from error


@dataclass
class Adapter:
    """A config and the trained tensors, whose names begin `views.`, `masks.` or `backbone.`."""

    config: AdapterConfig
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, source: Source) -> "Adapter":
        return cls(read_config(source), read_tensors(source.file(TENSORS)))

    def group(self, prefix: str) -> dict[str, Tensor]:
        """The tensors under `prefix`, without it."""
        start = f"{prefix}."
        return {n.removeprefix(start): t for n, t in self.tensors.items() if n.startswith(start)}

    def write(
        self, folder: Path, scores: Scores | None, place: str = "'path/to/this/folder'"
    ) -> None:
        """Write all but the backbone. `place` is the loader's arguments in the card's example."""
        write_tensors(self.tensors, folder / TENSORS)
        (folder / CARD).write_text(model_card(self.config, place, scores), encoding="utf-8")
        (folder / CONFIG).write_text(self.config.to_json(), encoding="utf-8")
