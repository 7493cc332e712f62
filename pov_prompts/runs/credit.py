"""What was trained for each camera of a run, so that a gain is credited to the right part."""

import torch

from pov_prompts.adaptation.methods import PUBLISHED
from pov_prompts.runs.run import Run

JOINT, BACKBONE_ALONE = "joint prompt", "backbone alone"

_PARTS = {
    "bottleneck": "a bottleneck adapter",
    "alignment": "a feature alignment",
    "head": "a linear head",
}
_CHANGE_THE_BACKBONE = [name for name in PUBLISHED if name != "infomax"]


def _tuned_prompts(run: Run) -> bool:
    """Whether the source views' tokens have trained. A frozen recipe leaves them as drawn."""
    prompts = run.model.view_prompts
    moved = [prompts[view].tokens_moved for view in prompts.sources]
    # Older adapters do not say, but their run's metrics do.
    return bool(prompts.num_tokens) and ("stage 2" in run.metrics if None in moved else any(moved))


def _is_added(run: Run, view: str | None) -> bool:
    return view in run.model.views and view not in run.model.view_prompts.sources


@torch.no_grad()
def trained_parts(run: Run, view: str | None) -> list[str]:
    """The parts that a view has of its own. None is a camera that the run has not seen."""
    prompts = run.model.view_prompts
    has_tokens = _tuned_prompts(run)
    if _is_added(run, view):  # Its tokens started as the joint prompt.
        tables, _ = prompts(prompts.ids([view, None], 2))
        has_tokens = not all(torch.allclose(*table) for table in tables.values())
    parts = ["prompt tokens"] * has_tokens
    if view is not None:
        parts += [text for name, text in _PARTS.items() if getattr(prompts[view], name) is not None]
    return parts


def backbone_changed(run: Run) -> bool:
    """Whether adapting trained weights that all views share, so that the earlier model is gone."""
    records = [entry for name, entry in run.metrics.items() if name.startswith("adapting ")]
    return any(
        isinstance(entry, dict) and entry.get("kept", entry.get("method")) in _CHANGE_THE_BACKBONE
        for entry in records
    )


def baseline_of(run: Run, view: str | None) -> str | None:
    """The baseline that `evaluate` shows as `before` for this camera, or None if it has none."""
    if backbone_changed(run):
        return None
    if _is_added(run, view):
        return JOINT
    return BACKBONE_ALONE if _tuned_prompts(run) else None
