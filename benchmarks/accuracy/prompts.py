"""What a new camera's prompts add to the frozen DINOv2-small. Each cell takes minutes."""

import copy
import time

from frozen import NEW, START, Camera, half_of, hits_of, trained
from tables import Results, kept, print_table

CAMERAS = {"rig": ["top", "head"], "ixmas": ["cam4"], "droid": ["wrist"]}
PARTS = ("alignment", "alignment and head", "prompts and alignment", "prompts, alignment and head")


def parts_of(camera, filmed):
    """Each part's hits, the seconds of training the prompts, and whether `adapt` kept them."""
    model, found = camera.run.model, {}
    for names, refine in ((PARTS[:2], False), (PARTS[2:], True)):
        start = time.process_time()
        result = camera.adapt(filmed, filmed, refine=refine)
        seconds = time.process_time() - start
        found[names[1]] = camera.hits()
        view = model.view_prompts[NEW] = copy.deepcopy(model.view_prompts[NEW])
        view.head = None  # What is left knows no classes, so the source cameras' head reads it.
        found[names[0]] = camera.hits()
    return found, seconds, result.kept == "refined"


def prompts(sets, cache, everything=False):
    results = Results()
    for data in sets:
        for number, fold in enumerate(data.folds if data.name in CAMERAS else ()):
            run = trained(data, fold, cache)
            half = half_of(run.classes)
            for view in data.cameras if everything else CAMERAS[data.name]:
                camera, column = Camera.of(run, data, fold, view), [f"{data.name} {view}"]
                results.add(START, column, camera.test, hits_of(run, camera.test))
                for footage, classes in (("all", run.classes), ("half", half)):
                    filmed = [i for i, row in enumerate(camera.rows) if row.label in classes]
                    key = (data.name, data.tuning, number, view, footage)
                    found, seconds, was_kept = kept(cache, key, parts_of, camera, filmed)
                    print(f"{key}: {len(filmed)} moments, {seconds:.0f} s, kept: {was_kept}")
                    for part, hits in found.items():
                        for row, hit in zip(camera.test, hits, strict=True):
                            kind = "filmed" if row.label in classes else "unfilmed"
                            scored = f"{footage} classes" if footage == "all" else kind
                            results.add(f"{scored}: {part}", column, [row], [hit])
    columns, rows = results.columns(), []
    for scored in ("all classes", "filmed", "unfilmed"):
        for part, over in zip(PARTS, (START, START, *PARTS[:2]), strict=True):
            name, rival = f"{scored}: {part}", START if over == START else f"{scored}: {over}"
            cells = (f"{results.top1(name, c)}, {results.gain(name, rival, c)}" for c in columns)
            rows.append([name, *cells])
    print_table("Top-1, and its gain over no footage or, with prompts, over none", columns, rows)
