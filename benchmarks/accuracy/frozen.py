"""New cameras for the default recipe, a frozen DINOv2-small, with no gradient steps."""

import random
from dataclasses import dataclass

import torch
from tables import Results, print_table

from pov_prompts import adapt, evaluate, suggest_labels
from pov_prompts.data.manifest import Manifest
from pov_prompts.method.motion import emphasis
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.runs.train import train
from pov_prompts.training.reading import Chosen, read
from pov_prompts.training.ridge import Ridge, Standardised
from pov_prompts.training.runtime import Runtime

RUNTIME = Runtime(device="cpu")
START, RIVAL, NEW = "no footage", ": ridge", "new"
MAIN = ["rig", "rig head", "droid wrist", "ixmas cam3", "ixmas cam4", "robocasa wrist"]


def of(rows, *views):
    return [row for row in rows if row.view in views]


def columns_of(data, view):
    """The rig's cameras are also pooled."""
    return [f"{data.name} {view}", *["rig"] * (data.name == "rig")]


def trained(data, fold, cache, **settings):
    source = Manifest("rows", of(fold[0], *data.sources))
    return train(source, TrainSettings(**settings), RUNTIME, cache=cache / "features")


def hits_of(run, rows, view=None):
    labels = [row.label for row in rows]
    return evaluate(run.model, run.inputs(rows), labels, view, precision="auto").hits.tolist()


def half_of(classes):
    return set(random.Random(0).sample(classes, len(classes) // 2))


@dataclass
class Camera:
    """A new camera's footage in one fold. `teachers` has the sources' rows of the same moments."""

    run: Run
    rows: list
    teachers: dict
    test: list

    @classmethod
    def of(cls, run, data, fold, view):
        teachers = {source: of(fold[1], source) for source in data.sources}
        return cls(run, of(fold[1], view), teachers, of(fold[2], view))

    def adapt(self, kept, paired=(), labelled=(), grouped=True, **options):
        """`kept` and `paired` index the footage; `labelled` indexes `kept`."""
        run, rows = self.run, [self.rows[i] for i in kept]
        if NEW in run.model.views:
            run.model.drop_view(NEW)
        teachers = {
            view: run.inputs([theirs[i] for i in paired])
            for view, theirs in self.teachers.items()
            if paired
        }
        return adapt(
            run.model,
            NEW,
            run.inputs(rows),
            teachers=teachers,
            labels={i: rows[i].label for i in labelled},
            groups=[row.recording or row.event for row in rows] if grouped else None,
            precision="auto",
            **{"refine": False} | options,
        )

    def hits(self):
        return hits_of(self.run, self.test, NEW)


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
    every, half = range(len(rows)), half_of(run.classes)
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
    filmed, truth = [i for i in every if rows[i].label in half], one_hot(run, rows)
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


def frozen(sets, cache, everything=False):
    results = Results()
    for data in sets:
        for fold in data.folds:
            run = trained(data, fold, cache)
            known, familiar = (of(fold[part], *data.sources) for part in (0, 2))
            features, targets = reading(run, known).features, one_hot(run, known)
            columns = [c for view in data.cameras for c in columns_of(data, view)]
            results.add("source cameras", columns, familiar, hits_of(run, familiar))
            for name, rows, own in [
                ("source cameras", familiar, columns),
                *((START, of(fold[2], view), columns_of(data, view)) for view in data.cameras),
            ]:
                hits = rival(run, features, targets, reading(run, rows).features, rows)
                results.add(name + RIVAL, own, rows, hits)
            for view in data.cameras:
                measure(Camera.of(run, data, fold, view), columns_of(data, view), results)
    report(results, results.columns(None if everything else MAIN))


def report(results, columns):
    names = [name for name in dict.fromkeys(row for row, _ in results.hits) if RIVAL not in name]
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
