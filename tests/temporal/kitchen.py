"""Synthetic feature videos of a fixed recipe, which small models learn in seconds."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from pov_prompts.temporal import Features, Segment, Video
from pov_prompts.training.temporal import SCHEDULE, new_model, train
from tests.clips import write_csv

GTEA = Path(__file__).parents[3] / "shared/data/gtea"
RECIPE = [("take", "cup"), ("open", "jar"), ("pour", "cup"), ("close", "jar")]
RATE, CHANNELS = 4, 12
SMALL = {"width": 24, "node_seconds": 0.5, "dropout": 0.0}
SENTENCES = torch.randn(len(RECIPE), 6, generator=torch.Generator().manual_seed(0))


def video(seed):
    """The recipe once, with pauses. One channel shows each action, and one the activity."""
    rng = np.random.default_rng(seed)
    labels, actions = [], []
    for index, action in enumerate(RECIPE, 1):
        labels += [0] * 2 * rng.integers(1, 3)
        start = len(labels)
        labels += [index] * 2 * rng.integers(6, 10)
        actions.append(Segment(start / RATE, len(labels) / RATE, action))
    values = np.eye(CHANNELS)[labels] + 0.15 * rng.standard_normal((len(labels), CHANNELS))
    values[:, -1] += seed % 2
    return Video(Features.of(values, rate=RATE), actions, ["tea", "coffee"][seed % 2], SENTENCES)


TRAIN, TEST = [video(seed) for seed in range(6)], [video(seed) for seed in range(6, 12)]


def trained(tasks, epochs=25, augment=False, videos=TRAIN, **settings):
    model = new_model(videos, tasks, **({} if "source" in settings else SMALL) | settings)
    train(
        model,
        videos,
        replace(SCHEDULE, epochs=epochs, batch_size=len(videos) // 2, learning_rate=1e-2),
        augment=augment,
    )
    return model


def write_manifest(folder, name, videos):
    rows = []
    for index, one in enumerate(videos):
        np.save(folder / f"{name}{index}.npy", one.features.values)
        for start, end, (verb, noun), _ in one.actions:
            times = {"video": f"{name}{index}.npy", "start": start, "end": end}
            rows.append(times | {"verb": verb, "noun": noun, "activity": one.activity})
    return write_csv(folder / f"{name}.csv", rows)
