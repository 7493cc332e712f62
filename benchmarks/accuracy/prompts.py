"""What each part of a new camera's view adds to the frozen DINOv2-small."""

from camera import NEW, START, Camera, half_of, hits_of
from sets import of
from tables import Results, print_table

from pov_prompts.runs.settings import TrainSettings

CAMERAS = {"rig": ["head", "top"], "ixmas": ["cam4"]}
ROWS = {  # Each row, and the row that its gain is over.
    START: START,
    "statistics": START,
    "statistics, tokens": "statistics",
    "statistics, bottlenecks": "statistics",
    "statistics, tokens, bottlenecks": "statistics",
    "statistics, head": START,
    "statistics, tokens, head": "statistics, head",
    "statistics, bottlenecks, head": "statistics, head",
    "statistics, tokens, bottlenecks, head": "statistics, head",
}


def _without_and_with_head(camera, footage, name, **options):
    """Without its head a view knows no classes, and the source cameras' classifier reads it."""
    kept = getattr(camera, footage)
    camera.adapt(kept, kept, **options)
    found = {f"{name}, head": camera.hits()}
    camera.run.model.view_prompts[NEW].head = None
    return found | {name: camera.hits()}


def parts_of(camera, footage):
    """The hits of a view that `adapt` makes with and without its prompts."""
    tokens = "tokens, " * bool(camera.run.model.view_prompts.num_tokens)
    return (
        {START: hits_of(camera.run, camera.test)}
        | _without_and_with_head(camera, footage, "statistics")
        | _without_and_with_head(camera, footage, f"statistics, {tokens}bottlenecks", refine=True)
    )


def tokens_alone(camera, footage):
    return _without_and_with_head(camera, footage, "statistics, tokens", refine=True, rank=0)


def by_default(bench, fold, view, footage):
    return parts_of(Camera.of(bench.run(fold.source_rows, TrainSettings()), fold, view), footage)


def add_parts(results, fold, view, footage, found):
    half = half_of(sorted({row.label for row in fold.source_rows}))
    for name, hits in found.items():
        for row, hit in zip(of(fold.test, view), hits, strict=True):
            kind = "all" if footage == "every" else "filmed" if row.label in half else "unfilmed"
            results.add((kind, name), [f"{fold.data} {view}"], [row], [hit])


def print_parts(results):
    columns = results.columns()
    for kind in ("all", "filmed", "unfilmed"):
        rows = [
            [name, *(results.with_gain((kind, name), (kind, over), c) for c in columns)]
            for name, over in ROWS.items()
        ]
        print_table(f"Top-1 on {kind} classes, and its gain", columns, rows)


def prompts(folds, bench):
    folds, results = [fold for fold in folds if fold.data in CAMERAS], Results()
    cases = [
        (fold, view, footage)
        for fold in folds
        for view in (fold.cameras if bench.every_camera else CAMERAS[fold.data])
        for footage in ("every", "half")
    ]
    for fold in folds:  # Cells that run side by side would each train it.
        bench.run(fold.source_rows, TrainSettings())
    for case, found in zip(cases, bench.cells(by_default, cases), strict=True):
        add_parts(results, *case, found)
    print_parts(results)
