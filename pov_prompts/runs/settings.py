"""The settings of `train` and `adapt`. Each field is a flag and a key of a settings file."""

import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import Field, asdict, dataclass, field, fields, replace
from importlib import resources
from pathlib import Path
from typing import Any, Self, get_args

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.files import MAX_CONFIG_BYTES, read_json
from pov_prompts.adaptation.methods import NAMES
from pov_prompts.training.tuning import Tuning

MADE_WITH = "made_with"
"""The key under which a run records, beside a job's settings, what else shaped the result."""

RECOMMENDED, KINETICS = "facebook/dinov2-small", "torchvision/mvit_v2_s"

_RECIPES = resources.files("pov_prompts.runs") / "recipes"


def setting(
    default: Any,
    text: str,
    *,
    choices: tuple[str, ...] = (),
    span: tuple[float, float] = (0, 1e6),
    common: bool = False,
) -> Any:
    return field(
        default=default, metadata={"help": text, "choices": choices, "span": span, "common": common}
    )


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


def _read_section(source: str, section: str, view: str | None) -> dict[str, Any]:
    """One command's table in a TOML file, a recipe, or the `settings.json` of a run."""
    path = Path(source)
    if path.suffix.lower() != ".json" or not path.is_file():
        tables = {key.lower(): table for key, table in _read_toml(source).items()}
    else:
        tables = read_json(path, MAX_CONFIG_BYTES)
        adapted = {key: tables.pop(key) for key in list(tables) if key.startswith("adapting ")}
        matching = [t for key, t in adapted.items() if key.lower() == f"adapting {view}".lower()]
        if view and len(adapted) > 1 and not matching:
            raise InputError(f"{source} has settings for {listed(adapted)}, but not for {view!r}.")
        if found := matching or list(adapted.values()):
            tables["adapt"] = found[-1]
    if stray := [k for k, v in tables.items() if k not in SECTIONS or not isinstance(v, dict)]:
        raise InputError(f"{source}: {listed(stray)} must be under [train] or [adapt].")
    return tables.get(section, {})


def _in_lower_case(values: Mapping[str, Any], known: Mapping[str, Field]) -> dict[str, Any]:
    """Choices may be written in any letter case."""
    return {
        name: value.lower() if known[name].metadata["choices"] and isinstance(value, str) else value
        for name, value in values.items()
    }


@dataclass(frozen=True)
class Settings:
    """What training and adapting share."""

    SECTION = ""

    epochs: int | None = setting(
        None,
        "How many passes to make over the clips. By default, more for a small data set.",
        span=(1, 1e5),
        common=True,
    )
    batch_size: int | None = setting(
        None,
        "How many clips make one step, over all processes. By default 16, or 8 for a new "
        "camera's prompts.",
        span=(1, 1e5),
    )
    learning_rate: float | None = setting(
        None,
        "The peak learning rate. By default, 2e-4 for a pretrained backbone in train, and 8e-3 "
        "for a new camera's prompts.",
        span=(1e-9, 10),
    )
    warmup: float = setting(
        0.1, "The share of steps over which the learning rate rises to its peak.", span=(0, 0.9)
    )
    accumulation: int = setting(
        1,
        "Cut each batch into at least this many parts, to save memory. The result is the same.",
        span=(1, 1024),
    )
    checkpointing: bool = setting(
        False, "Recompute activations in the backward pass, to save memory."
    )
    flip: bool | None = setting(
        None,
        "Mirror half of the clips. Use it only if no action depends on left and right. Off by "
        "default; adapt follows the run.",
    )
    min_scale: float = setting(
        0.7,
        "Zoom training clips in or out at random, keeping at least this share of the area.",
        span=(0.01, 1),
    )
    simulated_views: float = setting(
        0.0,
        "Turn this share of the clips by any angle, as a ceiling camera would see them.",
        span=(0, 1),
    )
    token_dropout: float | None = setting(
        None,
        "Leave out this share of a plain ViT's patches in training, to save time. By default "
        "half, and none in published methods.",
        span=(0, 0.9),
    )
    starter: bool | None = setting(
        None,
        "Learn (train) or use (adapt) a warm start for cameras at very different angles. On by "
        "default, except with --stage views.",
    )
    seed: int = setting(
        0,
        "Seeds every random choice. On a CPU, the same seed gives the same result.",
        span=(0, 2**32),
    )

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

    def tuning(self) -> Tuning:
        own = asdict(self)
        return Tuning(**{item.name: own[item.name] for item in fields(Tuning) if item.name in own})

    def job(self) -> dict[str, Any]:
        """The settings that must be the same to resume a job. The others are safe to change."""
        free = ("accumulation", "checkpointing", "view_epochs", "view_learning_rate")
        return {name: value for name, value in asdict(self).items() if name not in free}

    @classmethod
    def recorded_options(cls, source: str | None, view: str | None = None) -> dict[str, Any]:
        """The `precision` and `window` of the job that a run's `settings.json` records."""
        record = _read_section(source, cls.SECTION, view).get(MADE_WITH, {}) if source else {}
        kinds = {"precision": (str,), "window": (float, int)}
        if not isinstance(record, dict) or any(
            name in record and type(record[name]) not in kind for name, kind in kinds.items()
        ):
            raise InputError(f"{source}: {MADE_WITH!r} is damaged. Delete it from the file.")
        return {name: record[name] for name in kinds if name in record}

    @classmethod
    def load(cls, source: str | None, flags: Mapping[str, Any], view: str | None = None) -> Self:
        """Read this command's section of a settings file or a recipe; `flags` override it.

        A run that has several added cameras gives the settings of `view`.
        """
        table = _read_section(source, cls.SECTION, view) if source else {}
        table.pop(MADE_WITH, None)
        known = {item.name: item for item in fields(cls)}
        values: dict[str, Any] = {}
        for key, value in table.items():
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

    backbone: str | None = setting(
        None,
        f"The model to start from: library/name, mvit-tiny, a folder or a Hub repository. By "
        f"default {RECOMMENDED}, or with --stage all or --lora, {KINETICS}.",
        common=True,
    )
    views: str | None = setting(
        None, "The cameras to train on, such as cam0,cam1. By default, all of them.", common=True
    )
    stage: str | None = setting(
        None,
        "'views' keeps the backbone frozen, and is the default with no --backbone. 'all' trains "
        "it too, which is far slower, and is the default with one.",
        choices=("all", "views"),
        common=True,
    )
    simulate: bool = setting(
        True,
        "For a frozen image model, also learn heads for simulated head and ceiling cameras. "
        "Without them, training takes less than half the time.",
    )
    frames: int | None = setting(
        None,
        "How many frames to take from each clip. By default, the backbone's own number.",
        common=True,
    )
    size: str | None = setting(
        None,
        "The frames' height x width, such as 96x80. By default, the backbone's own or, for a "
        "frozen image model, the footage's shape.",
        common=True,
    )
    mean: str | None = setting(
        None,
        "The three pixel means on a 0-1 scale, such as 0.45,0.45,0.45. By default, the "
        "backbone's own.",
    )
    std: str | None = setting(
        None, "The three standard deviations of the pixels. By default, the backbone's own."
    )
    lora: int | None = setting(
        None, "Train LoRA of this rank in stage 1. By default, all weights train.", span=(1, 1024)
    )
    weight_decay: float = setting(0.05, "AdamW's weight decay in stage 1.", span=(0, 1))
    label_smoothing: float = setting(0.1, "The label smoothing in stage 1.", span=(0, 0.9))
    masks: str = setting(
        "hard",
        "Mark hands and objects with fixed or learned patches in stage 1, if the manifest has "
        "boxes.",
        choices=("hard", "soft", "off"),
    )
    mask_size: int | None = setting(
        None, "The side of those patches, in pixels. By default, 9% of the frame.", span=(1, 1024)
    )
    view_epochs: int | None = setting(
        None,
        "The passes for the view prompts and the warm start. By default, --epochs; without "
        "that, a frozen backbone under a new head tunes no prompts.",
        span=(1, 1e5),
    )
    view_learning_rate: float = setting(
        0.01, "The peak learning rate of the view prompts.", span=(1e-9, 10)
    )
    tokens: int | None = setting(
        None,
        "How many prompt tokens each view gets at each prompted layer. By default 2, or none if "
        "they would not be tuned.",
        span=(0, 1024),
    )
    level: str = setting(
        "block",
        "Which layers get prompts: model (the first), block (the first of each stage), layer "
        "(all), or a list such as 0,3.",
    )
    joint: str = setting(
        "mean",
        "How the views' prompts combine for a camera that has none.",
        choices=("mean", "sum"),
    )
    shared_prompt: bool = setting(False, "Give all cameras one prompt, in place of one each.")
    prompt_dropout: float = setting(0.0, "The dropout on the view prompts.", span=(0, 0.9))
    cross_view: str = setting(
        "sampled",
        "Match each clip's prediction under one other view, under all, or under one for a "
        "quarter of the clips.",
        choices=("sampled", "all", "partial"),
    )
    cross_view_weight: float = setting(0.001, "The weight of the cross-view loss. 0 turns it off.")

    @property
    def is_frozen(self) -> bool:
        return self.stage == "views" if self.stage else not (self.backbone or self.lora)

    @property
    def backbone_name(self) -> str:
        return self.backbone or (RECOMMENDED if self.is_frozen else KINETICS)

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

    labels: bool = setting(
        False,
        "Learn from every label that is filled in. By default, no label is read.",
        common=True,
    )
    shots: int | None = setting(
        None,
        "Learn from this many labels a class, drawn at random. By default, none.",
        span=(1, 1e6),
        common=True,
    )
    refine: bool = setting(
        True,
        "Train the camera's prompts to match its teachers. Without that, adapting takes one pass.",
        common=True,
    )
    method: str = setting(
        "auto",
        "auto uses all the evidence; unlabelled, pairs and labels use one kind. The published "
        "methods are paper, infomax, finetune, tent, shot and aad.",
        choices=NAMES,
    )
    rank: int | None = setting(
        None,
        "The rank of the view's bottleneck adapter; 0 gives it none. By default, 48 or the most"
        " that fits in 1 MB.",
        span=(0, 1024),
    )
    diversity: float = setting(
        1.0, "How hard infomax and shot pull towards even classes. 0 turns that off."
    )


SECTIONS = (TrainSettings.SECTION, AdaptSettings.SECTION)
