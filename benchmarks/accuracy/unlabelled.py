"""The default recipe with no synchronised footage, beside its own parts and published methods."""

from dataclasses import replace

from camera import START, Camera, hits_of
from sets import of
from tables import MAIN, Results, columns_of

from pov_prompts.runs.settings import TrainSettings

PUBLISHED = {
    f"unlabelled: {name}": {"method": name, "refine": True}
    for name in ("paper", "tent", "shot", "aad")
}


def unadapted(bench, fold):
    """The top rows, each with the hits of every new camera."""
    rows = fold.source_rows
    runs = {
        START: (rows, TrainSettings()),
        f"{START}, no boxes": ([replace(row, boxes=None) for row in rows], TrainSettings()),
        f"{START}, no simulated views": (rows, TrainSettings(simulate=False)),
    }
    test = of(fold.test, *fold.cameras)
    return {name: hits_of(bench.run(*recipe), test) for name, recipe in runs.items()}


def adapted(bench, fold, view, name):
    camera = Camera.of(bench.run(fold.source_rows, TrainSettings()), fold, view)
    if name in PUBLISHED:  # Changed weights would fill the cache with features of no further use.
        camera.run.model.cache_features(None)
    camera.adapt(camera.every, **PUBLISHED.get(name, {}))
    return camera.hits()


def unlabelled(folds, bench):
    results = Results()
    for fold, found in zip(folds, bench.cells(unadapted, [[f] for f in folds]), strict=True):
        for name, hits in found.items():
            for row, hit in zip(of(fold.test, *fold.cameras), hits, strict=True):
                results.add(name, columns_of(fold, row.view), [row], [hit])
    cases = [
        (fold, view, name)
        for fold in folds
        for view in fold.cameras
        for name in ("unlabelled", *PUBLISHED)
        if name not in PUBLISHED or bench.every_camera or (fold.data, view) == ("rig", "head")
    ]
    for (fold, view, name), hits in zip(cases, bench.cells(adapted, cases), strict=True):
        columns = columns_of(fold, view)[
            : 1 if name in PUBLISHED and not bench.every_camera else None
        ]
        results.add(name, columns, of(fold.test, view), hits)
    title = "Top-1, and its gain over no footage"
    results.print_gains(title, START, None if bench.every_camera else MAIN)
