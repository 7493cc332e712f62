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
        refine: Whether adapting may take gradient steps at all.
        rank: Of a new view's bottleneck adapter; 0 gives it none.
        starter: False keeps a new bottleneck adapter from starting as the model's warm start.
        diversity: The pull towards even classes in information maximisation.
    """

    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    accumulation: int = 1
    seed: int = 0
    warmup: float = 0.1
    token_dropout: float | None = None
    refine: bool = True
    rank: int | None = None
    starter: bool | None = None
    diversity: float = 1.0


@dataclass(frozen=True)
class Budget:
    """A stage's defaults: the epochs that show it `clips` clips, from `fewest` to `most`."""

    learning_rate: float
    clips: int = 0
    fewest: int = 1
    most: int = 1
    token_dropout: float = 0.0
    weight_decay: float = 0.0
    batch_size: int = 16

    def epochs(self, tuning: Tuning, size: int) -> int:
        return tuning.epochs or min(max(round(self.clips / size), self.fewest), self.most)

    def dropout(self, tuning: Tuning) -> float:
        return self.token_dropout if tuning.token_dropout is None else tuning.token_dropout

    def plan(self, tuning: Tuning, size: int) -> dict[str, Any]:
        """The fields of a `Schedule` for `size` items."""
        shared = ("warmup", "accumulation", "seed")
        return {name: getattr(tuning, name) for name in shared} | {
            "epochs": self.epochs(tuning, size),
            "batch_size": tuning.batch_size or self.batch_size,
            "learning_rate": tuning.learning_rate or self.learning_rate,
            "weight_decay": self.weight_decay,
        }
