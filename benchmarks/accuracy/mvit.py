"""A small MViT trained from scratch on the rig: the paper's recipe, then a camera's prompts."""

from dataclasses import replace

from camera import Camera, hits_of
from cells import RUNTIME
from prompts import add_parts, parts_of, print_parts, tokens_alone
from sets import rig
from tables import Results, columns_of

from pov_prompts.data.manifest import Manifest
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.runs.train import learn, rewrapped
from pov_prompts.training.placing import place

MVIT = TrainSettings(backbone="mvit-tiny", epochs=20, view_epochs=1)
SEEDS, CAMERAS, BARE = (0,), ("head", "top"), "source only"


def _settings(seed, masks):
    return replace(MVIT, seed=seed, masks=masks, starter=False)


def paper(bench, fold, seed, masks):
    """Stage 1 with or without masks. With them, also stage 2 with and without its KL term."""
    settings, source = _settings(seed, masks), Manifest("rows", fold.source_rows)
    run = bench.run(source.rows, settings)
    with run.model.prompts_disabled():
        found = {BARE if masks == "off" else "masking prompts": hits_of(run, fold.test)}
    if masks != "off":
        plain = rewrapped(run, source, settings)
        learn(plain, source, replace(settings, cross_view_weight=0.0), RUNTIME, actions=False)
        place(plain.model, RUNTIME)
        for name, one in (("and view prompts", plain), ("and the cross-view loss", run)):
            found[name] = hits_of(one, fold.test, one.views_of(fold.test))
    return found


def adapted(bench, fold, view, footage):
    run = bench.run(fold.source_rows, _settings(SEEDS[0], "hard"))
    camera = Camera.of(run, fold, view)
    return parts_of(camera, footage) | tokens_alone(camera, footage)


def mvit(folds, bench):
    for tuning in (fold.tuning for fold in folds if fold.data == "rig"):
        [fold] = rig(bench.cache, tuning, "deep-rig")
        results = Results()
        cases = [(fold, seed, masks) for seed in SEEDS for masks in ("off", "hard")]
        for (_, seed, _), found in zip(cases, bench.cells(paper, cases), strict=True):
            for name, hits in found.items():
                for row, hit in zip(fold.test, hits, strict=True):
                    is_new = row.view in fold.cameras
                    columns = columns_of(fold, row.view) if is_new else ["source cameras"]
                    # The seeds' results for one take stay in one group of the interval.
                    results.add(name, columns, [replace(row, view=f"{row.view} {seed}")], [hit])
        wanted = None if bench.every_camera else ["source cameras", fold.data, f"{fold.data} head"]
        results.print_gains(f"Top-1 over the seeds {SEEDS}, and its gain", BARE, wanted)

        results = Results()
        cases = [(fold, view, footage) for view in CAMERAS for footage in ("every", "half")]
        for (_, view, footage), found in zip(cases, bench.cells(adapted, cases), strict=True):
            add_parts(results, fold, view, footage, found)
        print_parts(results)
