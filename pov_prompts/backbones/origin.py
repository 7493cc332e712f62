"""Where a backbone came from, which lets an adapter name its base and hold only what changed."""

import re
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from pov_prompts._utils.errors import InputError, brief
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.backbones.weights.snapshot import Snapshot
from pov_prompts.hosts.registry import without_peft

ATTRIBUTE = "pov_prompts_origin"
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass
class Base:
    """How to get the backbone back.

    Attributes:
        architecture: `library/name`, or a built-in name.
        options: The sizes of a transformers model.
        weights: A name for `load_backbone`, never a path; None if the adapter's folder has them.
    """

    architecture: str
    options: dict[str, Any] = field(default_factory=dict)
    weights: str | None = None
    revision: str | None = None
    subfolder: str | None = None

    def __post_init__(self) -> None:
        given = (name for name in (self.weights, self.revision) if name is not None)
        for name in (self.architecture, *given):
            if not (isinstance(name, str) and _NAME.fullmatch(name)):
                raise InputError(f"{brief(repr(name))} is not the name of a model.")
        if not isinstance(self.options, dict):
            raise InputError("A base's options must be a table of names and values.")
        folder = self.subfolder
        is_path = isinstance(folder, str) and all(map(_NAME.fullmatch, folder.split("/")))
        if folder not in (None, "") and not is_path:
            raise InputError(f"{brief(repr(folder))} is not a folder of a repository.")


@dataclass(frozen=True)
class Origin:
    """What `load_backbone` records on a model. `snapshot` hashes the weights of `base`."""

    base: Base
    preprocessing: Preprocessing
    classes: list[str] | None
    snapshot: Snapshot


def origin_of(backbone: nn.Module) -> Origin | None:
    return getattr(without_peft(backbone), ATTRIBUTE, None)
