"""Turning settings into a schedule and an augmentation, with defaults that suit the data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pov_prompts.data.transforms import Augmentation
from pov_prompts.runs.settings import Settings
from pov_prompts.training.loop import Schedule

RANK = 48
MOST_UPDATE_BYTES = 950_000

_SIDED = re.compile(r"(?<![a-z])(left|right)(wards?)?(?![a-z])|clockwise", re.IGNORECASE)


@dataclass(frozen=True)
class Budget:
    """A stage's default length and learning rate.

    It runs for as many epochs as show it `clips` clips, within `fewest` and `most`.
    """

    learning_rate: float
    clips: int = 0
    fewest: int = 1
    most: int = 1

    def schedule(self, settings: Settings, size: int, **overrides: Any) -> Schedule:
        plan: dict[str, Any] = {
            "epochs": settings.epochs or min(max(round(self.clips / size), self.fewest), self.most),
            "batch_size": settings.batch_size,
            "learning_rate": settings.learning_rate or self.learning_rate,
            "warmup": settings.warmup,
            "accumulation": settings.accumulation,
            "seed": settings.seed,
        }
        return Schedule(**plan | {key: v for key, v in overrides.items() if v is not None})


def update_rank(widths: Sequence[int]) -> int:
    """The default rank of an update for layers of these widths."""
    return max(1, min(RANK, MOST_UPDATE_BYTES // (8 * sum(widths)) - 1))


def token_dropout(settings: Settings, default: float) -> float:
    return default if settings.token_dropout is None else settings.token_dropout


def mirrors(settings: Settings, classes: Sequence[str]) -> bool:
    """Whether to flip clips: a mirrored 'turn left' would be a wrongly labelled 'turn right'."""
    words = (re.sub("(?<=[a-z])(?=[A-Z])", " ", name) for name in classes)
    return not any(map(_SIDED.search, words)) if settings.flip is None else settings.flip


def augmentation(settings: Settings, classes: Sequence[str]) -> Augmentation:
    return Augmentation(
        flip=mirrors(settings, classes),
        min_scale=settings.min_scale,
        rotation=180,
        foreshortening=0.5,
        warp_share=settings.simulated_views,
    )
