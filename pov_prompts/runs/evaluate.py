"""Scoring a run on a manifest, and labelling new clips."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.data.leaks import describe_leaks, find_leaks
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.data.sync.windows import spread
from pov_prompts.runs.recordings import long_spans, window_seconds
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


def _infer_rows(
    run: Run,
    rows: Sequence[Row],
    views: Sequence[str | None],
    runtime: Runtime,
    window: float | None,
    **options: bool,
) -> Outputs:
    """Like `infer`, but a long row gets the mean over windows that cover all of it."""
    if not (spans := long_spans(run, rows, window)):
        return infer(run.model, run.clips(rows, cache_bytes=0), views, runtime, **options)
    window, pieces, owners = window_seconds(run, window), [], []
    for index, row in enumerate(rows):
        cut = spread(*spans[index], window, window) if index in spans else [(row.start, row.end)]
        pieces += [replace(row, start=start, end=end) for start, end in cut]
        owners += [index] * len(cut)
    clips = run.clips(pieces, cache_bytes=0)
    found = infer(run.model, clips, [views[index] for index in owners], runtime, **options)
    read, places, counts = torch.tensor(owners)[found.indices].unique(True, True, True)

    def mean(table: Tensor) -> Tensor:
        sums = table.new_zeros(len(read), table.shape[1]).index_add_(0, places, table)
        return sums / counts[:, None]

    unprompted = None if found.unprompted is None else mean(found.unprompted)
    return Outputs(read, mean(found.features), mean(found.probabilities), unprompted)


def evaluate(
    run: Run,
    manifest: Manifest,
    runtime: Runtime,
    *,
    skip_bad: bool = False,
    window: float | None = None,
) -> Evaluation:
    """Score the labelled rows, with prompts and without. Unseen cameras get the joint prompt.

    Long rows and `window` are as in `predict`.
    """
    scorable = respelled(labelled(manifest), run.model)
    rows = readable_rows(scorable, skip_bad=skip_bad)
    unknown = sorted({str(row.label) for row in rows}.difference(run.classes))
    if all(row.label in unknown for row in rows):
        raise InputError(
            f"{manifest.path} has no readable clip of the run's classes, {listed(run.classes)}. "
            f"Its labels are {listed(unknown)}."
        )
    outputs = _infer_rows(
        run, rows, run.views_of(rows), runtime, window, unprompted=True, skip_bad=skip_bad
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
    run: Run,
    rows: Sequence[Row],
    runtime: Runtime,
    *,
    view: str | None = None,
    top: int = 5,
    window: float | None = None,
) -> list[dict[str, Any]]:
    """The likeliest labels for each row, best first. `view` overrides the rows' own.

    A row far longer than the run's training clips, or longer than `window` seconds if that is
    given, gets the mean over windows that cover all of it.
    """
    views = run.views_of(rows) if view is None else [view] * len(rows)
    classes = run.classes
    probabilities = _infer_rows(run, rows, views, runtime, window).probabilities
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
