"""Training and scoring the long-video models."""

from pov_prompts.training.temporal.evaluation import evaluate
from pov_prompts.training.temporal.objective import SCHEDULE, new_model, train

__all__ = ["SCHEDULE", "evaluate", "new_model", "train"]
