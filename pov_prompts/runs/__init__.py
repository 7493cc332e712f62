"""Whole jobs, from a manifest or video files to a run folder, scores and predictions."""

from typing import TYPE_CHECKING, Any

from pov_prompts._utils.lazy import import_name

if TYPE_CHECKING:
    from pov_prompts.runs.from_files import (
        adapt_run,
        evaluate_run,
        predict_clip,
        predict_timeline,
        train_run,
    )
    from pov_prompts.runs.run import Run

# None of these may be the name of a submodule, which would replace it once imported.
__all__ = ["Run", "adapt_run", "evaluate_run", "predict_clip", "predict_timeline", "train_run"]

_HOMES = dict.fromkeys(__all__, "from_files") | {"Run": "run"}


def __getattr__(name: str) -> Any:
    return import_name(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return __all__
