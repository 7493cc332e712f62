"""Scoring a run on a manifest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.data.leaks import describe_leaks, find_leaks
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.data.splits import column_values
from pov_prompts.runs import credit
from pov_prompts.runs.cameras import wrong_cameras
from pov_prompts.runs.predict import infer_rows
from pov_prompts.runs.rows import labelled, readable_rows, respelled, speller
from pov_prompts.runs.run import Run
from pov_prompts.training.inference import Outputs
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.scores import Predictions, score


@dataclass
class ScoredRows:
    """The rows that were scored, the model's outputs for them, and the scores as JSON.

    Attributes:
        before: `[N, K]`, each row's probabilities before its camera's own parts were trained.
    """

    rows: list[Row]
    outputs: Outputs
    before: Tensor
    scores: dict[str, Any]


def _baselines(
    run: Run, rows: Sequence[Row], outputs: Outputs, runtime: Runtime, window: float | None
) -> tuple[Tensor, Tensor]:
    """The rows' probabilities from the backbone alone, and from each camera's `credit.baseline_of`.

    Only the rows of added views that have a part of their own go through the model again.
    """
    views, joint = run.views_of(rows), outputs.probabilities.clone()
    owners = {view for view in run.model.views if credit.trained_parts(run, view)}
    owners.difference_update(run.model.view_prompts.sources)
    if places := [index for index, view in enumerate(views) if view in owners]:
        again = [rows[index] for index in places]
        joint[places] = infer_rows(run, again, [None] * len(again), runtime, window).probabilities
    alone = joint if outputs.unprompted is None else outputs.unprompted
    kinds = {view: credit.baseline_of(run, view) for view in set(views)}
    is_alone = torch.tensor([kinds[view] == credit.BACKBONE_ALONE for view in views])
    return alone, torch.where(is_alone[:, None], alone, joint)


def _other_run(other: Run, scored: Manifest, runtime: Runtime, window: float | None) -> Predictions:
    """Another run's predictions for the scored rows, with its classes spelt as in the rows."""
    rows, labels = respelled(scored, other.model).rows, {str(row.label) for row in scored.rows}
    classes = list(map(speller(labels), other.classes))
    if labels.isdisjoint(classes):
        raise InputError(
            f"{scored.path} has no clip of the other run's classes, {listed(other.classes)}."
        )
    outputs = infer_rows(other, rows, other.views_of(rows), runtime, window)
    return Predictions(outputs.probabilities, classes)


def evaluate(
    run: Run,
    manifest: Manifest,
    runtime: Runtime,
    *,
    against: Run | None = None,
    group_by: str | None = None,
    skip_bad: bool = False,
    window: float | None = None,
) -> ScoredRows:
    """Score the labelled rows. Cameras that the run has not seen get the joint prompt.

    Args:
        against: Another run, to compare with by a paired test on the same rows.
        group_by: The column whose groups the intervals resample. By default, `recording`.
        window: As in `predict`.
    """
    model, scorable = run.model, respelled(labelled(manifest), run.model)
    if group_by:
        column_values(scorable.rows, group_by)
    rows = readable_rows(scorable, skip_bad=skip_bad)
    unknown = sorted({str(row.label) for row in rows}.difference(run.classes))
    if all(row.label in unknown for row in rows):
        raise InputError(
            f"{manifest.path} has no readable clip of the run's classes, {listed(run.classes)}. "
            f"Its labels are {listed(unknown)}."
        )
    # With no tokens, the backbone alone is the joint prompt, and needs no pass of its own.
    has_tokens = bool(model.view_prompts.num_tokens) and model._prompts_on()
    outputs = infer_rows(
        run, rows, run.views_of(rows), runtime, window, unprompted=has_tokens, skip_bad=skip_bad
    )
    rows = [rows[index] for index in outputs.indices.tolist()]
    alone, before = _baselines(run, rows, outputs, runtime, window)
    baselines = {"unprompted": Predictions(alone, run.classes)}
    if any(credit.baseline_of(run, view) for view in set(run.views_of(rows))):
        baselines["before"] = Predictions(before, run.classes)
    leaks = describe_leaks(find_leaks(run.footprint, rows))
    if against:
        baselines["against"] = _other_run(against, Manifest(manifest.path, rows), runtime, window)
        theirs = describe_leaks(find_leaks(against.footprint, rows))
        leaks += [f"For the other run, {leak}" for leak in theirs]

    ours = Predictions(outputs.probabilities, run.classes)
    scores = score(rows, ours, model.class_parts, baselines=baselines, group_by=group_by)
    for name, entry in scores["views"].items():
        view = name if name in model.views else None
        entry |= {"seen": view is not None, "trained": credit.trained_parts(run, view)}
        if baseline := credit.baseline_of(run, view):
            entry["before"]["baseline"] = baseline
        else:
            entry.pop("before", None)
    scores |= {
        "scored": len(rows),
        "skipped": len(scorable.rows) - len(rows),
        "unlabelled": len(manifest.rows) - len(scorable.rows),
        "unknown_labels": unknown,
        "backbone_adapted": credit.backbone_changed(run),
        "leaks": leaks,
        "wrong_cameras": wrong_cameras(run, rows, runtime),
        "checked_for_leaks": all("train" in one.settings for one in (run, against or run)),
        "synthetic": any(row.extra.get("synthetic", "").lower() == "yes" for row in rows),
    }
    return ScoredRows(rows, outputs, before, scores)
