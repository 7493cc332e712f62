"""New cameras for a frozen DINOv2-small that runs frame by frame.

Its prompts are not tuned, so each clip's features are computed once, with the joint prompt, and
`train_frozen` and `adapt` run on those.
"""

import copy
import random

import torch
from cells import group_of, rows_of, subset
from fine_tuned import RUNTIME
from safetensors.torch import load_file, save_file

from pov_prompts import adapt, suggest_labels, train_frozen
from pov_prompts.method.corrections import MAX_INPUTS
from pov_prompts.method.pooling import folded
from pov_prompts.model.prompted import Reading
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.runs.train import start_run
from pov_prompts.training.inference import infer
from pov_prompts.training.ridge import Ridge, Standardised

ROWS, WIDTH = 15, 384
SIZES = {"robocasa": None, "ixmas": "112x84"}
CHANGES = {
    "robocasa": {"wrist": ["left", "right"], "right": ["left"]},
    "ixmas": {"cam4": ["cam0", "cam1", "cam2"], "cam3": ["cam0", "cam1", "cam2"]},
}


def settings_for(name, **changes):
    return TrainSettings(
        backbone="facebook/dinov2-small", stage="views", size=SIZES[name], **changes
    )


def folds(name):
    """The people or takes to train on, to adapt on and to score."""
    if name == "robocasa":
        orders = ([(first + i) % 7 for i in range(7)] for first in range(7))
        return [(order[:4], order[4:], [7, 8, 9]) for order in orders]
    orders = [[(scored + i) % 7 for i in range(7)] for scored in range(3)]
    return [
        ([g for g in o[1:] if g not in o[k : k + 2]], o[k : k + 2], o[:1])
        for o in orders
        for k in (1, 3, 5)
    ]


def features_of(name, rows, sources, folder):
    file = folder / f"{name}.safetensors"
    if not file.exists():
        run = start_run(subset(rows, sources, range(10)), settings_for(name))
        clips = run.clips(rows, cache_bytes=0)
        save_file({"features": infer(run.model, clips, [None] * len(rows), RUNTIME).features}, file)
    return load_file(file)["features"]


def on_features(model):
    """A copy of the model that takes features in place of clips. It shares the frozen weights."""
    model = copy.deepcopy(model, {id(model.backbone.image_model): model.backbone.image_model})

    def read(features, view=None, *, describe=False):
        descriptors = folded(features.unflatten(1, (ROWS, -1)), MAX_INPUTS)
        return model.correct(Reading(features, model.backbone.head(features), descriptors), view)

    model.read = read
    return model


def probe(features, shares, queries):
    """The rival: ridge regression on the last layer that is read, averaged over the picture."""
    features, queries = (
        x.unflatten(1, (ROWS, -1))[:, :3, -WIDTH:].flatten(1) for x in (features, queries)
    )
    inputs = Standardised(features)
    ridge = Ridge(inputs.gram, shares)
    return torch.nn.functional.linear(queries, *inputs.linear(ridge.coefficients)) + ridge.intercept


def fold(blank, rows, features, view, sources, groups, seed):
    """Each row of the table, as a top-1 share."""
    labels = torch.tensor([blank.classes.index(row.label) for row in rows])
    count, draw = len(blank.classes), random.Random(seed)

    def pick(views, part):
        return [
            i for i, row in enumerate(rows) if row.view in views and group_of(row) in groups[part]
        ]

    def score(outputs, indices):
        return (outputs.argmax(1) == labels[indices]).float().mean().item()

    base, known, new, test = on_features(blank), pick(sources, 0), pick([view], 1), pick([view], 2)
    train_frozen(
        base,
        features[known],
        labels[known],
        [rows[i].view for i in known],
        events=[rows[i].event for i in known],
    )
    clips, truth, familiar = features[new], labels[new], pick(sources, 2)
    teachers = {source: features[pick([source], 1)] for source in sources}

    every = slice(None)

    def adapted(kept=every, paired=None, asked=()):
        model = on_features(base)
        given = {} if paired is None else {name: x[paired] for name, x in teachers.items()}
        adapt(model, "new", clips[kept], teachers=given, labels={i: truth[i] for i in asked})
        return score(model.read(features[test], "new").outputs, test)

    suggested = suggest_labels(base, clips, count)
    some = torch.isin(truth, torch.tensor(draw.sample(range(count), count // 4)))
    exact = torch.eye(count)[labels[known]]
    said = sum(base.read(x).outputs.softmax(1) for x in teachers.values())
    return {
        "source cameras: linear probe": score(
            probe(features[known], exact, features[familiar]), familiar
        ),
        "source cameras": score(base.read(features[familiar]).outputs, familiar),
        "no footage: linear probe": score(probe(features[known], exact, features[test]), test),
        "no footage": score(base.read(features[test]).outputs, test),
        "unlabelled": adapted(),
        "synchronised: linear probe": score(probe(clips, said, features[test]), test),
        "synchronised": adapted(paired=every),
        "as many random labels as classes": adapted(asked=draw.sample(range(len(new)), count)),
        "as many suggested labels": adapted(asked=suggested),
        "synchronised, and those labels": adapted(paired=every, asked=suggested),
        "all labels": adapted(asked=range(len(new))),
        "synchronised, a quarter of the classes": adapted(some, some),
        "unlabelled, a quarter of the classes": adapted(some),
        "wrongly paired": adapted(paired=draw.sample(range(len(new)), len(new))),
    }


def frozen(data, cells):
    for name, changes in CHANGES.items():
        rows = rows_of(data, name)
        for view, sources in changes.items():
            features = features_of(name, rows, sources, cells.folder)
            blank = start_run(subset(rows, sources, range(10)), settings_for(name)).model
            for seed, groups in enumerate(folds(name)):
                scores, _ = cells.kept(
                    [view, seed], fold, blank, rows, features, view, sources, groups, seed
                )
                for row, share in scores.items():
                    cells.add(row, view, share)
