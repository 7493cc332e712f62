"""The default recipe on what it does not know: unknown actions, and the wrong camera."""

from collections import defaultdict
from statistics import mean

import torch
from camera import NEW, Camera, half_of
from cells import RUNTIME
from sets import of, unit_of
from sklearn.metrics import roc_auc_score
from tables import print_table

from pov_prompts import adapt, check_camera
from pov_prompts.method.familiarity import familiarity
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.training.appearance import CameraCheck, read_looks
from pov_prompts.training.reading import Chosen, read
from pov_prompts.training.scores import indices_by


def _logits(run, rows, view):
    return read(run.model, Chosen(run.inputs(rows), range(len(rows))), view, RUNTIME).outputs


def _calibration_error(confidence, hits):
    """The expected calibration error, over five bins of equal size."""
    bins = confidence.argsort().tensor_split(5)
    return sum((confidence[b] - hits[b]).sum().abs().item() for b in bins) / len(hits)


def actions(bench, fold):
    """Train and adapt on half of the classes. Each clip's scores, by the kind of camera."""
    half = half_of(sorted({row.label for row in fold.source_rows}))
    run = bench.run([row for row in fold.source_rows if row.label in half], TrainSettings())
    found = defaultdict(list)
    for view in fold.sources + fold.cameras:
        kind, name, rows = "source", view, of(fold.test, view)
        if view in fold.cameras:
            camera, kind, name = Camera.of(run, fold, view), "added", NEW
            filmed = [i for i, row in enumerate(camera.rows) if row.label in half]
            camera.adapt(filmed, filmed)
        logits = _logits(run, rows, name)
        scores, (top, guesses) = familiarity(logits), logits.softmax(1).max(1)
        hits = [run.classes[g] == row.label for g, row in zip(guesses, rows, strict=True)]
        known, refused = [row.label in half for row in rows], run.model.refuses(scores, name)
        found[kind] += zip(
            known, scores.tolist(), top.tolist(), refused.tolist(), hits, strict=True
        )
    return {kind: torch.tensor(clips) for kind, clips in found.items()}


def cameras(bench, fold):
    """Whether each check raised an alarm, or named the camera, for single clips and whole takes."""
    run, found = bench.run(fold.source_rows, TrainSettings()), defaultdict(list)
    model, views = run.model, fold.sources + fold.cameras

    def looks(view):
        rows = of(fold.test, view)
        return read_looks(model, Chosen(run.inputs(rows), range(len(rows))), RUNTIME), rows

    for view in fold.cameras:
        named = [CameraCheck.of(model, one[None], None).looks_like for one in looks(view)[0]]
        found["an unseen camera is taken for a known one"] += map(bool, named)
    for view in fold.cameras:
        adapt(model, view, run.inputs(of(fold.adapt, view)), refine=False, precision="auto")
    for view in views:
        seen, rows = looks(view)
        # DROID's two fixed cameras stand anywhere, so nothing tells one from the other.
        alike = fold.sources if fold.data == "droid" and view in fold.sources else [view]
        others = [name for name in views if name not in alike]
        takes = indices_by([unit_of(row) for row in rows]).values()
        for size, groups in (("clip", [[n] for n in range(len(rows))]), ("take", takes)):
            for own in (seen[group] for group in groups):
                found[f"false alarms, one {size}"].append(not CameraCheck.of(model, own, view).ok)
                checks = (CameraCheck.of(model, own, name) for name in others)
                found[f"swaps caught, one {size}"] += [not check.ok for check in checks]
        whole = [
            check_camera(model, run.inputs(rows), v, precision="auto") for v in (view, *others)
        ]
        found["false alarms, all its footage"].append(not whole[0].ok)
        found["swaps caught, all its footage"] += [not check.ok for check in whole[1:]]
        if len(alike) == 1:
            named = [CameraCheck.of(model, one[None], None).looks_like for one in seen]
            found["a clip with no name gets its own view"] += [name == view for name in named]
    return found


def unknown(folds, bench):
    names = list(dict.fromkeys(fold.data for fold in folds))
    table = defaultdict(dict)
    for name in names:
        own = [fold for fold in folds if fold.data == name]
        results = [actions(bench, fold) for fold in own]
        for kind in ("source", "added"):
            known, score, top, refused, hits = torch.cat([r[kind] for r in results]).T
            known = known.bool()
            for row, value in {
                "AUROC": roc_auc_score(known, score),
                "AUROC of the top probability": roc_auc_score(known, top),
                "known actions refused": refused[known].mean(),
                "unknown actions refused": refused[~known].mean(),
                "calibration error": _calibration_error(top[known], hits[known]),
            }.items():
                table[f"{kind} cameras: {row}"][name] = value
        results = [cameras(bench, fold) for fold in own]
        for row in results[0]:
            table[row][name] = mean(flag for result in results for flag in result[row])
    rows = [[row, *(f"{100 * cells[n]:.1f}" for n in names)] for row, cells in table.items()]
    print_table("In percent", names, rows)
