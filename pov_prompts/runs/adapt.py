"""Adding a camera to a run, from the rows of a manifest."""

import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.adaptation.camera import adapt_footage
from pov_prompts.adaptation.evidence import Footage, Teacher
from pov_prompts.adaptation.result import Adaptation
from pov_prompts.adaptation.suggest import suggest_labels
from pov_prompts.data.leaks import footprint
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.runs.answers import matched
from pov_prompts.runs.recordings import check_pairs, windows_of_long_rows
from pov_prompts.runs.rows import label_ids, labelled, readable_rows, respelled, speller
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import AdaptSettings
from pov_prompts.runs.teachers import teachers_of
from pov_prompts.training.items import group_numbers, label_tensor
from pov_prompts.training.jitter import Jittered
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.scores import indices_by


@dataclass(frozen=True)
class Plan:
    """The rows that a view learns from. They have labels only where those may be read.

    Attributes:
        teachers: The known cameras' rows of the same events.
    """

    view: str
    rows: list[Row]
    teachers: list[Row]


def _shots(rows: Sequence[Row], count: int, seed: int) -> set[int]:
    draw, groups = random.Random(seed), indices_by([row.label for row in rows])
    drawn = (draw.sample(group, min(count, len(group))) for label, group in groups.items() if label)
    return {index for group in drawn for index in group}


def _camera(run: Run, manifest: Manifest, view: str) -> tuple[Manifest, str]:
    """The manifest and the view's name, spelt as the run spells them."""
    return respelled(manifest, run.model), speller(run.model.views)(view)


def _in_decoding_order(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (str(row.video), row.start or 0))


def plan_adaptation(
    run: Run, manifest: Manifest, view: str, settings: AdaptSettings, window: float | None = None
) -> Plan:
    """Choose the rows to learn from, cut long ones into windows, and check their files."""
    manifest, view = _camera(run, manifest, view)
    if view in run.model.view_prompts.sources:
        raise InputError(
            f"The run already has the view {view!r} as a source: its views are "
            f"{listed(run.model.views)}."
        )
    target = manifest.select([view])
    if settings.shots or settings.labels:
        label_ids(labelled(target).rows, run.classes)
    read = _shots(target.rows, settings.shots, settings.seed) if settings.shots else ()
    rows = [
        row if i in read or (settings.labels and not settings.shots) else row.unlabelled()
        for i, row in enumerate(target.rows)
    ]
    teachers = (
        teachers_of(run.model, manifest, view) if settings.method in ("auto", "pairs") else []
    )
    chosen = Manifest(manifest.path, rows + [row.unlabelled() for row in teachers])
    cut = windows_of_long_rows(
        run, Manifest(manifest.path, readable_rows(chosen)), window=window
    ).rows
    rows, teachers = [r for r in cut if r.view == view], [r for r in cut if r.view != view]
    if not rows:
        raise InputError(f"{manifest.path}: the footage of {view!r} shows no motion.")
    moments = {row.moment for row in rows} - {None}
    teachers = [row for row in teachers if row.moment in moments]
    if teachers:
        check_pairs(rows, teachers)
    return Plan(view, _in_decoding_order(rows), teachers)


def apply_plan(
    run: Run,
    plan: Plan,
    settings: AdaptSettings,
    runtime: Runtime,
    checkpoints: Path | None = None,
    *,
    guarded: bool = True,
) -> Adaptation:
    """Add the plan's view to `run`, in place, and record what was found."""
    rows, teachers = plan.rows, {}
    for view, members in indices_by([row.view for row in plan.teachers]).items():
        theirs = [plan.teachers[index] for index in members]
        places = {row.moment: place for place, row in enumerate(theirs)}
        paired = {i: places[row.moment] for i, row in enumerate(rows) if row.moment in places}
        teachers[view] = Teacher(run.inputs(theirs, cache_bytes=0), paired)
    augmented = run.inputs(rows, augmentation=run.augmentation(settings))
    footage = Footage(
        plan.view,
        run.inputs(rows),
        Jittered(augmented) if settings.method in ("auto", "pairs") else augmented,
        label_tensor([row.label for row in rows], len(rows), run.classes),
        teachers,
        group_numbers([row.recording or row.video for row in rows], len(rows)),
    )
    runtime.say(f"Adapting to {plan.view} from {len(rows):,} clips, on {runtime}.")
    stages = run.stages(settings, runtime, checkpoints)
    result = adapt_footage(run.model, footage, stages, settings.method, guarded=guarded)
    name = f"adapting {plan.view}"
    run.metrics[name] = {"method": settings.method, "applied": result.applied} | asdict(result)
    run.metrics.pop("scores", None)
    run.settings[name] = asdict(settings)
    run.remember(footprint(rows + plan.teachers))
    return result


adapt = apply_plan  # Users' code imports it by this name, which earlier docs showed.


def suggest(
    run: Run,
    manifest: Manifest,
    view: str,
    count: int,
    runtime: Runtime,
    window: float | None = None,
) -> list[Row]:
    """The view's rows that are most worth labelling, best first. No label is read."""
    manifest, view = _camera(run, manifest, view)
    target = Manifest(manifest.path, readable_rows(manifest.select([view])))
    rows = _in_decoding_order(windows_of_long_rows(run, target, window=window).rows)
    done = [index for index, row in enumerate(rows) if row.label]
    chosen = suggest_labels(
        run.model,
        run.inputs(rows, cache_bytes=0),
        count,
        view=view if view in run.model.views else None,
        labelled=done if len(done) + count <= len(rows) else (),
        runtime=runtime,
    )
    return [rows[index] for index in chosen]


def with_labels(manifest: Manifest, answers: Manifest) -> Manifest:
    """The manifest, with the labels that `answers` gives to the same clips, and its other clips."""
    rows = list(manifest.rows)
    for index, row in matched(manifest, answers):
        if index is None:
            rows.append(row)
        else:
            rows[index] = row
    return Manifest(manifest.path, rows)
