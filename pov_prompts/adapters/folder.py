"""An adapter's files: tensors and a config, to and from a folder or a Hub repository."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pov_prompts.adapters.card import Scores, model_card
from pov_prompts.adapters.config import AdapterConfig
from pov_prompts.adapters.hub import Source
from pov_prompts.errors import InputError

CONFIG = "config.json"
TENSORS = "adapter_model.safetensors"
BACKBONE = "backbone.safetensors"
CARD = "README.md"
FILES = (BACKBONE, TENSORS, CARD, CONFIG)  # In the order of writing.

MAX_CONFIG_BYTES = 16 * 2**20


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}") from error
    _check_filled(tensors, f"{path} cannot be loaded")
    return tensors


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    _check_filled(tensors, "Nothing was saved")
    save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, path)


def _check_filled(tensors: Mapping[str, Tensor], problem: str) -> None:
    if not tensors:
        raise InputError(f"{problem}: there are no tensors.")
    for name, tensor in tensors.items():
        if tensor.numel() == 0:
            raise InputError(f"{problem}: {name} is empty. If it is sharded, gather it first.")
        if not tensor.isfinite().all():
            raise InputError(f"{problem}: {name} has values that are not finite.")


def read_config(source: Source) -> AdapterConfig:
    path = source.file(CONFIG)
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_CONFIG_BYTES:,} bytes.")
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
