"""The settings of `train` and `adapt`. Each field is a flag and a key of a TOML file."""

import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import Field, asdict, dataclass, field, fields, replace
from importlib import resources
from pathlib import Path
from typing import Any, Self, get_args

from pov_prompts._utils.errors import InputError, listed

_METHODS = ("pairs", "unlabelled", "labels", "paper", "infomax", "finetune", "tent", "shot", "aad")
_RECIPES = resources.files("pov_prompts.runs") / "recipes"


def setting(
    default: Any, text: str, *, choices: tuple[str, ...] = (), span: tuple[float, float] = (0, 1e6)
) -> Any:
    return field(default=default, metadata={"help": text, "choices": choices, "span": span})


def kind_of(annotation: Any) -> type:
    """The type that a field has when it is set."""
    return next(iter(get_args(annotation)), annotation)


def split_names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


def recipe_names() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in _RECIPES.iterdir())


def _read_toml(source: str) -> dict[str, Any]:
    file = Path(source) if Path(source).is_file() else _RECIPES / f"{source}.toml"
    if not file.is_file():
        raise InputError(f"{source} is neither a file nor a recipe: {listed(recipe_names())}.")
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{source} is not valid UTF-8 TOML: {error}") from error


def _in_lower_case(values: Mapping[str, Any], known: Mapping[str, Field]) -> dict[str, Any]:
    """Choices may be written in any letter case."""
    return {k: str(v).lower() if known[k].metadata["choices"] else v for k, v in values.items()}


@dataclass(frozen=True)
class Settings:
    """What training and adapting share."""

    SECTION = ""

    epochs: int | None = setting(None, "Passes over the clips; by default, to suit.", span=(1, 1e5))
    batch_size: int = setting(16, "Clips in a step, over all processes.", span=(1, 1e5))
    learning_rate: float | None = setting(
        None, "The highest; by default, to suit.", span=(1e-9, 10)
    )
    warmup: float = setting(0.1, "The share of steps in which the rate rises.", span=(0, 0.9))
    accumulation: int = setting(1, "Parts to cut each batch into, to save memory.", span=(1, 1024))
    checkpointing: bool = setting(False, "Recompute activations, to save memory.")
    flip: bool | None = setting(None, "Mirror clips; by default, unless labels say left or right.")
    min_scale: float = setting(0.7, "The least share of the picture in a crop.", span=(0.01, 1))
    simulated_views: float = setting(
        0.0, "The share of clips to turn by any angle, for ceiling cameras.", span=(0, 1)
    )
    token_dropout: float | None = setting(
        None, "The share of a timm ViT's tokens to leave out; by default, to suit.", span=(0, 0.9)
    )
    starter: bool | None = setting(
        None, "Learn, or begin from, an update for strange cameras; off with --stage views."
    )
    seed: int = setting(0, "On a CPU, the same seed gives the same result.", span=(0, 2**32))

    def __post_init__(self) -> None:
        for item in fields(self):
            value, kind = getattr(self, item.name), kind_of(item.type)
            if value is None and item.default is None:
                continue
            choices, (low, high) = item.metadata["choices"], item.metadata["span"]
            if type(value) is not kind and (kind, type(value)) != (float, int):
                raise InputError(f"{item.name} must be of type {kind.__name__}, not {value!r}.")
            if choices and value not in choices:
                raise InputError(f"{item.name} must be one of {listed(choices)}, not {value!r}.")
            if kind in (int, float) and not (math.isfinite(value) and low <= value <= high):
                raise InputError(f"{item.name} must be from {low:g} to {high:g}, not {value}.")

    def job(self) -> dict[str, Any]:
        """What an unfinished job must keep. The rest saves memory, or belongs to stage 2 alone."""
        free = ("accumulation", "checkpointing", "view_epochs", "view_learning_rate")
        return {name: value for name, value in asdict(self).items() if name not in free}

    @classmethod
    def load(cls, source: str | None, flags: Mapping[str, Any]) -> Self:
        """Read this command's section of a TOML file or a recipe; `flags` override it."""
        document = _read_toml(source) if source else {}
        sections = {key.lower(): table for key, table in document.items()}
        if stray := [
            k for k, v in sections.items() if k not in SECTIONS or not isinstance(v, dict)
        ]:
            raise InputError(f"{source}: {listed(stray)} must be under [train] or [adapt].")
        known = {item.name: item for item in fields(cls)}
        values: dict[str, Any] = {}
        for key, value in sections.get(cls.SECTION, {}).items():
            name = key.lower().replace("-", "_")
            if name not in known or name in values:
                raise InputError(
                    f"{source}: [{cls.SECTION}] {key!r} is unknown or repeated. The settings are "
                    f"{listed(known, 50)}."
                )
            if kind_of(known[name].type) is str and isinstance(value, list | int):
                value = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            values[name] = value
        try:
            saved = cls(**_in_lower_case(values, known))
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        return replace(saved, **_in_lower_case(flags, known))


@dataclass(frozen=True)
class TrainSettings(Settings):
    SECTION = "train"

    backbone: str = setting("torchvision/mvit_v2_s", "mvit-tiny, library/name, a folder or a repo.")
    views: str | None = setting(None, "The source cameras, such as cam0,cam1; by default, all.")
    stage: str = setting("all", "'views' keeps a trained backbone.", choices=("all", "views"))
    frames: int | None = setting(None, "Frames in a clip; by default, the backbone's own.")
    size: str | None = setting(None, "Height x width, such as 96x80; likewise.")
    mean: str | None = setting(None, "Three pixel means on a 0-1 scale, if the backbone has none.")
    std: str | None = setting(None, "Three standard deviations, likewise.")
    lora: int | None = setting(None, "Train LoRA of this rank, not all weights.", span=(1, 1024))
    weight_decay: float = setting(0.05, "In stage 1.", span=(0, 1))
    label_smoothing: float = setting(0.1, "In stage 1.", span=(0, 0.9))
    masks: str = setting("hard", "If the manifest has boxes.", choices=("hard", "soft", "off"))
    mask_size: int | None = setting(None, "In pixels; by default, 9% of the frame.", span=(1, 1024))
    view_epochs: int | None = setting(None, "Of stage 2 and the starter.", span=(1, 1e5))
    view_learning_rate: float = setting(0.01, "In stage 2.", span=(1e-9, 10))
    tokens: int = setting(2, "For each view at each prompted layer.", span=(1, 1024))
    level: str = setting("block", "model, block, layer, or layers such as 0,3.")
    joint: str = setting("mean", "How unseen cameras' prompts are made.", choices=("mean", "sum"))
    shared_prompt: bool = setting(False, "Ignore the views: one prompt serves all cameras.")
    prompt_dropout: float = setting(0.0, "On the view prompts.", span=(0, 0.9))
    cross_view: str = setting(
        "sampled", "Which other views to match.", choices=("sampled", "all", "partial")
    )
    cross_view_weight: float = setting(0.001, "0 turns the cross-view loss off.")

    def numbers(self, name: str, kind: type, counts: tuple[int, ...] | None = None) -> Any:
        """A setting such as `96x80` or `0,3` as a list of numbers, or None if it is not set."""
        if (text := getattr(self, name)) is None:
            return None
        try:
            values = [kind(part) for part in re.split("[,xX\u00d7]", text)]
        except ValueError:
            values = []
        if not values or (counts and len(values) not in counts):
            meaning = self.__dataclass_fields__[name].metadata["help"]
            raise InputError(f"Cannot read {name} {text!r}. It takes: {meaning}")
        return values


@dataclass(frozen=True)
class AdaptSettings(Settings):
    SECTION = "adapt"

    method: str = setting(
        "auto",
        f"One of {', '.join(_METHODS)}. auto picks among the first three.",
        choices=("auto", *_METHODS),
    )
    rank: int | None = setting(
        None, "Of the view's update; 0 gives it only tokens.", span=(0, 1024)
    )
    shots: int | None = setting(None, "Read the labels of this many clips a class.", span=(1, 1e6))
    diversity: float = setting(1.0, "The pull towards even classes; 0 turns it off.")


SECTIONS = (TrainSettings.SECTION, AdaptSettings.SECTION)
