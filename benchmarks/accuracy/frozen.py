"""New cameras for the default recipe, a frozen DINOv2-small, with no gradient steps."""

import random

import torch
from camera import START, Camera, half_of, hits_of
from cells import RUNTIME
from figures import draw_figures
from sets import of
from tables import MAIN, Results, columns_of, print_table

from pov_prompts import suggest_labels
from pov_prompts.method.motion import emphasis
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.training.reading import Chosen, read
from pov_prompts.training.ridge import Ridge, Standardised

RIVAL = ": ridge"


def reading(run, rows):
    return read(run.model, Chosen(run.inputs(rows), range(len(rows))), None, RUNTIME)


def rival(run, features, targets, queries, test):
    """Plain ridge regression on the classifier's whole descriptor, with motion weighted alike."""
    inputs = Standardised(features, emphasis(features.shape[1], True))
    ridge = Ridge(inputs.gram, targets)
    weight, bias = inputs.linear(ridge.coefficients)
    guesses = (queries @ weight.T + bias + ridge.intercept).argmax(1).tolist()
    return [run.classes[guess] == row.label for guess, row in zip(guesses, test, strict=True)]


def one_hot(run, rows):
    return torch.eye(len(run.classes))[[run.classes.index(row.label) for row in rows]]


def mixes(rows, classes):
    """For each lopsided mix of classes, the indices of `rows` that have about that mix."""
    order = random.Random(0).sample(classes, len(classes))
    members = [[i for i, row in enumerate(rows) if row.label == name] for name in order]
    others = [i for group in members[1:] for i in group[:1]]
    tail = [i for k, group in enumerate(members, 1) for i in group[: max(1, 2 * len(group) // k)]]
    background = (members[0] * 6 * len(others))[: 6 * len(others)]
    return {"one class": members[0], "a long tail": tail, "85% background": background + others}


def measure(camera, columns, results):
    run, rows, test = camera.run, camera.rows, camera.test
    every, half = camera.every, half_of(run.classes)
    own, queries = (reading(run, part).features for part in (rows, test))
    said = sum(reading(run, t).outputs.softmax(1) for t in camera.teachers.values())
    said /= len(camera.teachers)

    def record(name, hits, only=None):
        places = range(len(test)) if only is None else only
        results.add(name, columns, [test[i] for i in places], [hits[i] for i in places])

    def ridge(kept, targets):
        return rival(run, own[kept], targets[kept], queries, test)

    record(START, hits_of(run, test))
    suggested = suggest_labels(run.model, run.inputs(rows), len(run.classes), runtime=RUNTIME)
    filmed, truth = camera.half, one_hot(run, rows)
    guessed = reading(run, rows).outputs.softmax(1)
    for name, arguments, other in [
        ("unlabelled", (every,), ridge(every, guessed)),
        ("synchronised", (every, every), ridge(every, said)),
        ("half synchronised", (filmed, filmed), ridge(filmed, said)),
        ("suggested labels", (every, (), suggested), ridge(suggested, truth)),
        ("all labels", (every, (), every), ridge(every, truth)),
    ]:
        camera.adapt(*arguments)
        for suffix, hits in (("", camera.hits()), (RIVAL, other)):
            if name != "half synchronised":
                record(name + suffix, hits)
                continue
            for part, is_filmed in (("filmed", True), ("unfilmed", False)):
                places = [i for i, row in enumerate(test) if (row.label in half) == is_filmed]
                record(f"{name}: {part}{suffix}", hits, places)

    wrong = random.Random(0).sample(every, len(rows))
    camera.adapt(every, wrong)
    record("wrong pairs", camera.hits())
    camera.adapt(*([i for i in order for _ in range(3)] for order in (every, wrong)), grouped=False)
    record("wrong pairs, overlapping windows", camera.hits())
    for name, kept in mixes(rows, run.classes).items():
        for evidence, paired in (("unlabelled", ()), ("synchronised", kept)):
            if kept:
                camera.adapt(kept, paired)
                hits = camera.hits()
                record(f"{name}, {evidence}", hits)
                record(f"{name}, {evidence}: own mix", hits, mixes(test, run.classes)[name])


def frozen(folds, bench):
    results = Results()
    for fold in folds:
        known, familiar = fold.source_rows, of(fold.test, *fold.sources)
        run = bench.run(known, TrainSettings())
        features, targets = reading(run, known).features, one_hot(run, known)
        columns = [c for view in fold.cameras for c in columns_of(fold, view)]
        results.add("source cameras", columns, familiar, hits_of(run, familiar))
        for name, rows, own in [
            ("source cameras", familiar, columns),
            *((START, of(fold.test, view), columns_of(fold, view)) for view in fold.cameras),
        ]:
            hits = rival(run, features, targets, reading(run, rows).features, rows)
            results.add(name + RIVAL, own, rows, hits)
        for view in fold.cameras:
            measure(Camera.of(run, fold, view), columns_of(fold, view), results)
    report(results, results.columns(None if bench.every_camera else MAIN))
    if bench.figures:
        draw_figures(results, folds, bench)


def report(results, columns):
    names = [name for name in results.rows() if RIVAL not in name]
    useful = [name for name in names if any((name + RIVAL, c) in results.hits for c in columns)]

    def table(title, rows, cell):
        print_table(title, columns, [[row, *(cell(row, c) for c in columns)] for row in rows])

    def against(row, column):
        return f"{results.top1(row + RIVAL, column)}, {results.gain(row, row + RIVAL, column)}"

    table(
        "Top-1, and its gain over no footage", useful, lambda r, c: results.with_gain(r, START, c)
    )
    table("Ridge regression's top-1, and our gain over it", useful, against)
    harmful = [name for name in names if name not in useful]
    table("Harmful footage: the change in top-1", harmful, lambda r, c: results.gain(r, START, c))
