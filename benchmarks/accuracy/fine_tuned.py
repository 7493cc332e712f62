"""New cameras for a ViT-Tiny fine-tuned on three IXMAS cameras, beside published methods."""

import copy
from dataclasses import replace

from frozen import RUNTIME, START, Camera, half_of, hits_of, of
from sets import unit_of
from tables import Results, kept, print_table

from pov_prompts import suggest_labels
from pov_prompts.data.manifest import Manifest
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.runs.train import train

SCORED = ("s00", "s01", "s02")
VIT = TrainSettings(
    backbone="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", frames=8, size="96x80"
)


def trained(rows, settings, folder):
    if not (folder / "config.json").exists():
        train(rows, settings, RUNTIME, folder.with_suffix(".unfinished")).save(folder)
    return Run.load(folder)


def adapted(camera, arguments, options):
    camera = replace(camera, run=copy.deepcopy(camera.run))  # Some methods train the backbone.
    camera.adapt(*arguments, **options)
    return camera.hits()


def cases(camera):
    run, every = camera.run, range(len(camera.rows))
    filmed = [i for i in every if camera.rows[i].label in half_of(run.classes)]
    suggested = suggest_labels(run.model, run.inputs(camera.rows), 12, runtime=RUNTIME)
    published = {"refine": True, "epochs": 5}
    return {
        "synchronised, no prompts": ((every, every), {}),
        "synchronised": ((every, every), {"refine": True}),
        "half of the classes synchronised": ((filmed, filmed), {"refine": True}),
        "12 suggested labels": ((every, (), suggested), {}),
        "unlabelled, no warm start": ((every,), {}),
        "unlabelled": ((every,), {"refine": True}),
        **{
            f"unlabelled: {name}": ((every,), published | {"method": name})
            for name in ("paper", "tent", "shot", "aad")
        },
    }


def fine_tuned(sets, cache, everything=False):
    results = Results()
    for data in (data for data in sets if data.name == "ixmas"):
        rows = [row for part in data.folds[0] for row in part]
        rows.sort(key=lambda row: row.event)
        source = [row for row in of(rows, *data.sources) if unit_of(row) not in SCORED]
        run = trained(Manifest("rows", source), VIT, cache / "vit-tiny")
        for person in SCORED:
            others = [row for row in rows if unit_of(row) in SCORED and unit_of(row) != person]
            fold = source, others, [row for row in rows if unit_of(row) == person]
            familiar = of(fold[2], *data.sources)
            results.add("source cameras", data.cameras, familiar, hits_of(run, familiar))
            for view in data.cameras:
                camera = Camera.of(run, data, fold, view)
                results.add(START, [view], camera.test, hits_of(run, camera.test))
                for name, case in cases(camera).items():
                    hits = kept(cache, ("vit-tiny", person, view, name), adapted, camera, *case)
                    results.add(name, [view], camera.test, hits)
    columns, names = results.columns(), dict.fromkeys(name for name, _ in results.hits)
    rows = [[name, *(results.with_gain(name, START, c) for c in columns)] for name in names]
    print_table("Top-1, and its gain over no footage", columns, rows)
