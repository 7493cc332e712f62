"""An adapter's `config.json`. It may come from a stranger, so every field is checked."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from pov_prompts._utils.errors import InputError, brief, listed
from pov_prompts._utils.typed import check_fields
from pov_prompts.backbones.origin import Base
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.hosts.opaque.wiring import Wiring
from pov_prompts.method.corrections import PARTS

FORMAT_VERSION = 4


def _upgrade(fields: dict[str, Any], version: int) -> None:
    """Bring an earlier format's fields up to date. `stored_views.upgrade` does its tensors."""
    if version < 3 and fields.get("preprocessing") is not None:
        fields["preprocessing"] |= {"crop": True, "flip": False}
    if version < 4:
        rank = fields.pop("update_rank", 0)
        fields["ranks"] = dict.fromkeys(fields.pop("update_views", ()), rank)
        fields["parts"] = {view: ["head"] for view in fields.pop("head_views", ())}


@dataclass
class AdapterConfig:
    """Everything about an adapter but its tensors. `docs/formats.md` describes the fields."""

    host: str
    fingerprint: dict[str, str]
    views: list[str]
    sources: list[str]
    layers: list[int]
    widths: list[int]
    num_tokens: int
    joint: str
    dropout: float = 0.0
    tokens_moved: dict[str, bool] = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)
    parts: dict[str, list[str]] = field(default_factory=dict)
    starter_rank: int = 0
    mask_size: int | None = None
    mask_kind: str | None = None
    lora: dict[str, float] = field(default_factory=dict)
    classes: list[str] | None = None
    class_parts: list[list[str]] | None = None
    preprocessing: Preprocessing | None = None
    base: Base | None = None
    wiring: Wiring | None = None

    def __post_init__(self) -> None:
        if not self.sources:
            raise InputError("sources must name a view.")
        for name in ("sources", "tokens_moved", "ranks", "parts"):
            if len(set(getattr(self, name)) & set(self.views)) != len(getattr(self, name)):
                raise InputError(f"{name} must be some of the views, each named once.")
        if not all(kind in PARTS for kinds in self.parts.values() for kind in kinds):
            raise InputError(f"a view's parts must be among {listed(PARTS)}.")
        if self.class_parts and [len(p) for p in self.class_parts] != [2] * len(self.classes or ()):
            raise InputError("class_parts must give a verb and a noun for each class.")
        if self.base and not self.preprocessing:
            raise InputError("a base needs its preprocessing.")
        if min(self.num_tokens, self.starter_rank, *self.ranks.values()) < 0:
            raise InputError("num_tokens, ranks and starter_rank must be 0 or more.")
        if bool(self.num_tokens) != bool(self.layers):
            raise InputError("layers must be empty if num_tokens is 0, and only then.")
        pixels = (*self.preprocessing.mean, *self.preprocessing.std) if self.preprocessing else ()
        if not all(map(math.isfinite, (*pixels, *self.lora.values()))):
            raise InputError("mean, std and the LoRA scales must be finite.")

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: bytes) -> AdapterConfig:
        try:
            fields = dict(json.loads(text))
            version = fields.pop("format_version", None)
            if fields.get("model_type") == "pov-prompts-temporal":
                raise InputError("it is a long-video model; use `pov-prompts temporal predict`.")
            if version is None:
                raise InputError("it has no format_version, so pov-prompts did not write it.")
            if version not in range(1, FORMAT_VERSION + 1):
                raise InputError(
                    f"it has format version {version!r}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade pov-prompts."
                )
            _upgrade(fields, version)
            if fields.get("preprocessing") is not None:
                fields["preprocessing"] = Preprocessing(**fields["preprocessing"])
            if fields.get("base") is not None:
                fields["base"] = Base(**fields["base"])
            if fields.get("wiring") is not None:
                check_fields(Wiring, dict(fields["wiring"]))
                fields["wiring"] = Wiring(**fields["wiring"])
            check_fields(cls, fields)
            return cls(**fields)
        except (OverflowError, RecursionError, TypeError, ValueError) as error:
            raise InputError(brief(error)) from error
