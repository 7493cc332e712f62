"""An adapter's files: tensors and a config, to and from a folder or a Hub repository."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import MAX_CONFIG_BYTES, check_size
from pov_prompts._utils.hub import Source
from pov_prompts._utils.tensors import read_tensors, write_tensors
from pov_prompts.adapters.card import Scores, model_card
from pov_prompts.adapters.config import AdapterConfig
from pov_prompts.method import stored_views

CONFIG = "config.json"
TENSORS = "adapter_model.safetensors"
BACKBONE = "backbone.safetensors"
CARD = "README.md"
FILES = (BACKBONE, TENSORS, CARD, CONFIG)  # In the order of writing.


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
    def read(cls, source: Source) -> Adapter:
        config, tensors = read_config(source), read_tensors(source.file(TENSORS))
        stored_views.upgrade(tensors, "views.", config.views, [*config.ranks], [*config.parts])
        return cls(config, tensors)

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
