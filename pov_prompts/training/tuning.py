"""What a user may set about a stage of training, and each stage's defaults. It needs no torch."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tuning:
    """Options for gradient steps. None leaves the choice to the stage.

    Attributes:
        epochs: Passes over the clips.
        learning_rate: The peak of the cosine schedule.
        warmup: The share of steps in which the rate rises.
        accumulation: The fewest parts to cut each batch into.
        token_dropout: The share of a plain ViT's patch tokens to leave out.
    """

    epochs: int | None = None
    batch_size: int = 16
    learning_rate: float | None = None
    warmup: float = 0.1
    accumulation: int = 1
    token_dropout: float | None = None
    seed: int = 0


@dataclass(frozen=True)
class Budget:
    """A stage's defaults: the epochs that show it `clips` clips, from `fewest` to `most`."""

    learning_rate: float
    clips: int = 0
    fewest: int = 1
    most: int = 1
    token_dropout: float = 0.0
    weight_decay: float = 0.0

    def epochs(self, tuning: Tuning, size: int) -> int:
        return tuning.epochs or min(max(round(self.clips / size), self.fewest), self.most)

    def dropout(self, tuning: Tuning) -> float:
        return self.token_dropout if tuning.token_dropout is None else tuning.token_dropout

    def plan(self, tuning: Tuning, size: int) -> dict[str, Any]:
        """The fields of a `Schedule` for `size` items."""
        shared = ("batch_size", "warmup", "accumulation", "seed")
        return {name: getattr(tuning, name) for name in shared} | {
            "epochs": self.epochs(tuning, size),
            "learning_rate": tuning.learning_rate or self.learning_rate,
            "weight_decay": self.weight_decay,
        }
