"""The long-video figures on GTEA, from held-out videos only.

    python benchmarks/gtea.py DATA [steps segmentation ablations moments backpack hiero]

DATA holds fold1 to fold4, each with a file such as S1_Cheese_C1.npz for all 28 videos: `features`
[T, 128] at 15 rows a second, `labels` [T] and `held_out`. Each fold has its own extractor, so
folds are never mixed. Prints Markdown tables: the mean ± standard deviation over folds and seeds.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pov_prompts._utils.progress import console
from pov_prompts.temporal import (
    Features,
    Segment,
    TemporalModel,
    Video,
    find_steps,
    learn_procedure,
)
from pov_prompts.temporal.clustering import spectral
from pov_prompts.temporal.metrics import step_scores
from pov_prompts.temporal.segments import labels_at, runs, without
from pov_prompts.temporal.steps import METHODS
from pov_prompts.temporal.text import embed_sentences
from pov_prompts.training.temporal import SCHEDULE, evaluate, new_model, train

RATE = 15
VERBS = ["", "close", "fold", "open", "pour", "put", "scoop", "shake", "spread", "stir", "take"]
SUPPORT = ["action", "boundary", "activity", "next", "order"]

Rows = Iterator[tuple[str, dict[str, float]]]
Videos = list[Video]


def read_fold(folder: Path) -> tuple[Videos, Videos]:
    """The training and the held-out videos."""
    split: tuple[Videos, Videos] = ([], [])
    for path in sorted(folder.glob("*.npz")):
        features = Features.load(path, rate=RATE)
        with np.load(path) as arrays:
            actions = without(runs(arrays["labels"], features.edges), 0)
            actions = [action._replace(label=VERBS[action.label]) for action in actions]
            split[bool(arrays["held_out"])].append(
                Video(features, actions, path.stem.split("_")[1])
            )
    if not all(split):
        raise SystemExit(f"{folder} does not hold a fold of GTEA.")
    return split


def trained(
    videos: Videos, task: str | list[str], seed: int, epochs: int = SCHEDULE.epochs, **settings: Any
) -> TemporalModel:
    augment = settings.pop("augment", True)
    model = new_model(videos, [task] if isinstance(task, str) else task, seed=seed, **settings)
    train(model, videos, replace(SCHEDULE, epochs=epochs, seed=seed), augment=augment)
    return model


def discovery(test: Videos, found: list[list[Segment]]) -> dict[str, float]:
    truth, clusters = [], []
    for video, segments in zip(test, found, strict=True):
        actions = [action._replace(label=VERBS.index(action.label)) for action in video.actions]
        truth.append(labels_at(actions, video.features.times))
        clusters.append(labels_at(segments, video.features.times))
    return step_scores(truth, clusters)


def steps(_: Videos, test: Videos, seed: int) -> Rows:
    for method in METHODS:
        found = [find_steps(video.features, 7, method=method, seed=seed) for video in test]
        yield method, discovery(test, found) | {"segments": np.mean([len(s) for s in found])}
    found = [find_steps(video.features, 5, seed=seed) for video in test]
    yield "sticky, K = 5", discovery(test, found) | {"segments": np.mean([len(s) for s in found])}


def segmentation(videos: Videos, test: Videos, seed: int) -> Rows:
    yield from evaluate(trained(videos, "segmentation", seed), test)["segmentation"].items()


def ablations(videos: Videos, test: Videos, seed: int) -> Rows:
    variants: dict[str, dict[str, Any]] = {
        "one level": {"levels": 1},
        "GraphSAGE for the gated convolution": {"convolution": "sage"},
        "no augmentation": {"augment": False},
    }
    for name, settings in variants.items():
        model = trained(videos, "segmentation", seed, **settings)
        yield name, evaluate(model, test)["segmentation"]["model"]


def moments(videos: Videos, test: Videos, seed: int) -> Rows:
    yield from evaluate(trained(videos, "moments", seed, 80, levels=4), test)["moments"].items()


def backpack(videos: Videos, test: Videos, seed: int) -> Rows:
    """Each task in turn is new, and the other four are its support."""
    brief = partial(trained, videos, seed=seed, epochs=20, augment=False)
    for system in ("egopack", "hier-egopack"):
        shape = {"system": system, "levels": 1, "node_seconds": 8 / RATE, "dropout": 0.1}
        for task in SUPPORT:
            support = brief([name for name in SUPPORT if name != task], **shape)
            models = {
                "single task": brief(task, **shape),
                "fine-tuned": brief(task, source=support, backpack=False),
                "backpack": brief(task, source=support),
            }
            real = support.prototypes
            noise = torch.randn(real.shape, generator=torch.Generator().manual_seed(seed))
            support.prototypes = noise * real.std()
            models["random prototypes"] = brief(task, source=support)
            for name, model in models.items():
                own, rival, *_ = evaluate(model, test)[task].values()
                ((metric, value),) = own.items()
                yield f"{system}: {name}", {f"{task} {metric}": value}
            if system != "egopack":
                yield "simple baseline", {f"{task} {metric}": rival[metric]}


@cache
def sentence_vectors() -> torch.Tensor:
    return embed_sentences([f"The person's hands {verb} something." for verb in VERBS])


def hiero(videos: Videos, test: Videos, seed: int) -> Rows:
    """Label-supervised: each action's narration is a template sentence made from its verb."""
    real = sentence_vectors()
    noise = torch.randn(real.shape, generator=torch.Generator().manual_seed(seed))
    variants: dict[str, tuple[torch.Tensor, dict[str, Any]]] = {
        "HiERO": (real, {}),
        "no thread loss": (real, {"thread_weight": 0}),
        "no threads": (real, {"thread_weight": 0, "threads": 1}),
        "random vectors for text": (noise / noise.norm(dim=1, keepdim=True), {}),
    }
    for name, (vectors, settings) in variants.items():
        told, asked = (
            [
                replace(v, narrations=vectors[[VERBS.index(a.label) for a in v.actions]])
                for v in some
            ]
            for some in (videos, test)
        )
        model = trained(told, "narration", seed, 30, **settings)
        scores = evaluate(model, asked)["narration"]
        found = [learn_procedure(model, video.features, seed=seed) for video in test]
        yield name, {"discovery F1": discovery(test, found)["F1"]} | scores["model"]
        if name == "HiERO":
            yield "random answers", scores["random"]
    seconds, found = 4 * model.config.node_seconds, []
    for features in (video.features for video in test):
        labels = spectral(features.resampled(seconds, features.count(seconds)), 7, 0.5, seed=seed)
        found.append(runs(labels, seconds * np.arange(len(labels) + 1)))
    yield "raw features, same resolution", {"discovery F1": discovery(test, found)["F1"]}


# Each experiment, with its number of seeds.
EXPERIMENTS = {steps: 3, segmentation: 3, ablations: 1, moments: 1, backpack: 1, hiero: 1}


def print_table(results: dict[str, dict[str, list[tuple[int, float]]]], folds: list[int]) -> None:
    columns = list(dict.fromkeys(metric for row in results.values() for metric in row))
    print(f"\n| Folds {', '.join(map(str, folds))} | {' | '.join(columns)} |")
    print("|---" * (len(columns) + 1) + "|")
    for name, row in results.items():
        cells = []
        for metric in columns:
            values = [value for fold, value in row.get(metric, []) if fold in folds]
            digits = 2 if metric.endswith("(s)") else 1
            cells.append(
                f"{np.mean(values):.{digits}f} ± {np.std(values):.{digits}f}" if values else ""
            )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    known = {experiment.__name__: experiment for experiment in EXPERIMENTS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("experiments", nargs="*", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--folds", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--seeds", type=int, help="runs for each fold")
    options = parser.parse_args()
    if unknown := set(options.experiments) - set(known):
        parser.error(f"unknown experiments: {', '.join(unknown)}")
    console.quiet = True
    for experiment in map(known.__getitem__, options.experiments or known):
        seeds = options.seeds or EXPERIMENTS[experiment]
        results: dict[str, Any] = defaultdict(lambda: defaultdict(list))
        for fold in options.folds:
            split = read_fold(options.data / f"fold{fold}")
            for seed in range(seeds):
                for name, scores in experiment(*split, seed):
                    for metric, value in scores.items():
                        results[name][metric].append((fold, value))
        print(f"\n## {experiment.__name__}, {seeds} seed(s) a fold")
        if 1 in options.folds and len(options.folds) > 1:
            print_table(results, [fold for fold in options.folds if fold != 1])
        print_table(results, options.folds)


if __name__ == "__main__":
    main()
