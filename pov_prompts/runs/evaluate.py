"""Scoring a run on a manifest, and labelling new clips."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.data.leaks import describe_leaks, find_leaks
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.runs.rows import labelled, readable_rows, respelled
from pov_prompts.runs.run import Run
from pov_prompts.training.inference import Outputs, infer
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.scores import score


@dataclass
class Evaluation:
    """The rows that were scored, the model's outputs for them, and the scores as JSON."""

    rows: list[Row]
    outputs: Outputs
    scores: dict[str, Any]


def evaluate(
    run: Run, manifest: Manifest, runtime: Runtime, *, skip_bad: bool = False
) -> Evaluation:
    """Score the labelled rows, with prompts and without. Unseen cameras get the joint prompt."""
    scorable = respelled(labelled(manifest), run.model)
    rows = readable_rows(scorable, skip_bad=skip_bad)
    unknown = sorted({str(row.label) for row in rows}.difference(run.classes))
    if all(row.label in unknown for row in rows):
        raise InputError(
            f"{manifest.path} has no readable clip of the run's classes, {listed(run.classes)}. "
            f"Its labels are {listed(unknown)}."
        )
    clips = run.clips(rows, cache_bytes=0)
    outputs = infer(
        run.model, clips, run.views_of(rows), runtime, unprompted=True, skip_bad=skip_bad
    )
    rows = [rows[index] for index in outputs.indices.tolist()]
    assert outputs.unprompted is not None
    scores = score(
        rows, outputs.probabilities, outputs.unprompted, run.classes, run.model.class_parts
    )
    for view, entry in scores["views"].items():
        entry["seen"] = view in run.model.views
    scores |= {
        "scored": len(rows),
        "skipped": len(scorable.rows) - len(rows),
        "unlabelled": len(manifest.rows) - len(scorable.rows),
        "unknown_labels": unknown,
        "leaks": describe_leaks(find_leaks(run.footprint, rows)),
        "checked_for_leaks": "train" in run.settings,
        "synthetic": any(row.extra.get("synthetic", "").lower() == "yes" for row in rows),
    }
    return Evaluation(rows, outputs, scores)


def predict(
    run: Run, rows: Sequence[Row], runtime: Runtime, *, view: str | None = None, top: int = 5
) -> list[dict[str, Any]]:
    """The likeliest labels for each row, best first. `view` overrides the rows' own."""
    views = run.views_of(rows) if view is None else [view] * len(rows)
    classes = run.classes
    probabilities = infer(run.model, run.clips(rows, cache_bytes=0), views, runtime).probabilities
    best = probabilities.topk(min(top, len(classes)))
    return [
        {
            "video": str(row.video),
            **{name: time for name in ("start", "end") if (time := getattr(row, name)) is not None},
            "view": used,
            "predictions": [
                {"label": classes[index], "probability": probability}
                for index, probability in zip(indices, shares, strict=True)
            ],
        }
        for row, used, indices, shares in zip(
            rows, views, best.indices.tolist(), best.values.tolist(), strict=True
        )
    ]
