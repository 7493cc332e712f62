"""New cameras for a ViT-Tiny fine-tuned on three IXMAS cameras, beside published methods."""

from dataclasses import replace

from camera import START, Camera, hits_of
from cells import RUNTIME
from sets import of, unit_of
from tables import Results
from unlabelled import PUBLISHED

from pov_prompts import suggest_labels
from pov_prompts.runs.settings import TrainSettings

SCORED = ("s00", "s01", "s02")
VIT = TrainSettings(
    backbone="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", frames=8, size="96x80"
)
CASES = {  # The footage, whether it has teachers, and options of `adapt`.
    "synchronised, no prompts": ("every", True, {}),
    "synchronised": ("every", True, {"refine": True}),
    "half of the classes synchronised": ("half", True, {"refine": True}),
    "12 suggested labels": ("every", False, {}),
    "unlabelled, no warm start": ("every", False, {}),
    "unlabelled": ("every", False, {"refine": True}),
    **{name: ("every", False, options | {"epochs": 5}) for name, options in PUBLISHED.items()},
}


def unadapted(bench, folds):
    run = bench.run(folds[0].source_rows, VIT)
    return [hits_of(run, fold.test) for fold in folds]


def adapted(bench, fold, view, name):
    camera = Camera.of(bench.run(fold.source_rows, VIT), fold, view)
    (footage, taught, options), run, labelled = CASES[name], camera.run, ()
    if "labels" in name:
        labelled = suggest_labels(run.model, run.inputs(camera.rows), 12, runtime=RUNTIME)
    kept = getattr(camera, footage)
    camera.adapt(kept, kept if taught else (), labelled, **options)
    return camera.hits()


def _one_training_set(fold):
    """Folds that all train on the same four people, so that one model serves them."""
    rows = sorted(fold.train + fold.adapt + fold.test, key=lambda row: (row.event, row.view))
    train = [row for row in rows if unit_of(row) not in SCORED]
    for number, person in enumerate(SCORED):
        others = [row for row in rows if unit_of(row) in SCORED and unit_of(row) != person]
        test = [row for row in rows if unit_of(row) == person]
        yield replace(fold, number=number, train=train, adapt=others, test=test)


def fine_tuned(folds, bench):
    if not (ixmas := [fold for fold in folds if fold.data == "ixmas"]):
        return
    folds, results = list(_one_training_set(ixmas[0])), Results()
    for fold, hits in zip(folds, bench.cells(unadapted, [[folds]])[0], strict=True):
        for row, hit in zip(fold.test, hits, strict=True):
            if row.view in fold.sources:
                results.add("source cameras", fold.cameras, [row], [hit])
            else:
                results.add(START, [row.view], [row], [hit])
    cases = [(fold, view, name) for fold in folds for view in fold.cameras for name in CASES]
    for (fold, view, name), hits in zip(cases, bench.cells(adapted, cases), strict=True):
        results.add(name, [view], of(fold.test, view), hits)
    results.print_gains("Top-1, and its gain over no footage", START)
