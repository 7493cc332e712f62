"""New cameras for a ViT-Tiny that the default `train` tuned on three IXMAS cameras."""

import copy
import random
import time
from dataclasses import replace

import torch
from cells import rows_of, subset

from pov_prompts.data.manifest import Manifest
from pov_prompts.runs.adapt import adapt, plan_adaptation, suggest
from pov_prompts.runs.evaluate import predict
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import AdaptSettings, TrainSettings
from pov_prompts.runs.train import train
from pov_prompts.training.inference import infer
from pov_prompts.training.ridge import Ridge, Standardised
from pov_prompts.training.runtime import Runtime

SOURCES = ("cam0", "cam1", "cam2")
TRAINING, SCORED = (3, 4, 5, 6), (0, 1, 2)
VIT = TrainSettings(
    backbone="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", frames=8, size="96x80"
)
RUNTIME = Runtime(device="cpu")


def trained(rows, settings, folder):
    if not (folder / "config.json").exists():
        train(rows, settings, RUNTIME, folder.with_suffix(".unfinished")).save(folder)
    return Run.load(folder)


def top1(run, rows):
    answers = predict(run, rows, RUNTIME)
    hits = [a["predictions"][0]["label"] == r.label for a, r in zip(answers, rows, strict=True)]
    return sum(hits) / len(hits)


def adapted(run, rows, view, test, options):
    run, start = copy.deepcopy(run), time.process_time()
    if options.get("labels"):
        asked = suggest(run, Manifest("rows", rows), view, len(run.classes), RUNTIME)
        rows = [row if row in asked else row.unlabelled() for row in rows]
    settings = AdaptSettings(**options)
    plan = plan_adaptation(run, Manifest("rows", rows), view, settings)
    RUNTIME.say(str(adapt(run, plan, settings, RUNTIME)))
    seconds = time.process_time() - start
    return top1(run, test), seconds


def unadapted(run, rows, test):
    """The time is that of predicting the footage of every camera."""
    start = time.process_time()
    predict(run, rows, RUNTIME)
    seconds = time.process_time() - start
    return top1(run, test), seconds


def probe(run, rows, view, test):
    """The rival: ridge regression from the last features to the teachers' mean prediction."""
    own, teachers = [r for r in rows if r.view == view], [r for r in rows if r.view != view]
    said, new, scored = (
        infer(run.model, run.clips(r), run.views_of(r), RUNTIME) for r in (teachers, own, test)
    )
    inputs = Standardised(new.features)
    ridge = Ridge(inputs.gram, said.probabilities.unflatten(0, (len(own), -1)).mean(1))
    guesses = (
        torch.nn.functional.linear(scored.features, *inputs.linear(ridge.coefficients))
        + ridge.intercept
    ).argmax(1)
    hits = [run.classes[guess] == row.label for guess, row in zip(guesses, test, strict=True)]
    return sum(hits) / len(hits), None


def shuffled(rows, view, seed):
    events = [row.event for row in rows if row.view == view]
    drawn = dict(zip(events, random.Random(seed).sample(events, len(events)), strict=True))
    return [replace(row, event=drawn[row.event]) if row.view == view else row for row in rows]


def fine_tuned(data, cells):
    rows, folder = rows_of(data, "ixmas"), cells.folder / "run"
    _, seconds = cells.kept(
        "train", lambda: bool(trained(subset(rows, SOURCES, TRAINING), VIT, folder))
    )
    run = Run.load(folder)
    for person in SCORED:
        test = subset(rows, SOURCES, [person]).rows
        cells.add(
            "no footage", "sources", cells.kept(["sources", person], top1, run, test)[0], seconds
        )
    for view in ("cam4", "cam3"):
        for person in SCORED:
            test = subset(rows, [view], [person]).rows
            both = subset(rows, [*SOURCES, view], set(SCORED) - {person}).rows
            alone = [row for row in both if row.view == view]
            some = random.Random(person).sample(run.classes, 3)
            cells.measure("no footage", view, person, unadapted, run, both, test)
            cells.measure("synchronised: linear probe", view, person, probe, run, both, view, test)
            cases = {
                "synchronised, no refining": (both, {"refine": False}),
                "synchronised": (both, {}),
                "12 suggested labels": (alone, {"labels": True}),
                "unlabelled": (alone, {}),
                "unlabelled, no warm start": (alone, {"starter": False}),
                **{
                    f"unlabelled: {name}": (alone, {"method": name, "epochs": 5})
                    for name in ("paper", "tent", "shot", "aad")
                },
                "synchronised, a quarter of the classes": (
                    [r for r in both if r.label in some],
                    {},
                ),
                "unlabelled, a quarter of the classes": ([r for r in alone if r.label in some], {}),
                "wrongly paired": (shuffled(both, view, person), {}),
            }
            for name, (footage, options) in cases.items():
                cells.measure(name, view, person, adapted, run, footage, view, test, options)
