"""The long-video figures on GTEA, from held-out videos only.

    python benchmarks/gtea.py DATA [EXPERIMENT ...] [--folds 2 3 4]

DATA holds fold1 to fold4, each with a file such as S1_Cheese_C1.npz for all 28 videos: `features`
[T, 128] at 15 rows a second, `labels` [T] and `held_out`. Each fold has its own extractor, so
folds are never mixed. Prints Markdown tables: the mean ± standard deviation over folds and seeds.

Targets: `steps` no worse than k-means, and 8 above it for shared steps; segmentation F1 of 78 at
0.10 and 62 at 0.50; `next` 10% under the chain that starts from the model's last action; a backpack
above a single task by more than the spread; HiERO's features above the raw ones.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import cache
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
    enriched,
    find_shared_steps,
    find_steps,
)
from pov_prompts.temporal.features.text import embed_sentences
from pov_prompts.temporal.models.grounding import node_features
from pov_prompts.temporal.segments import labels_at, runs, without
from pov_prompts.temporal.steps.finding import METHODS
from pov_prompts.temporal.tasks.metrics import step_scores
from pov_prompts.training.temporal import SCHEDULE, evaluate, new_model, train

RATE = 15
VERBS = ["", "close", "fold", "open", "pour", "put", "scoop", "shake", "spread", "stir", "take"]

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


def discovery(test: Videos, found: list[list[Segment]], pooled: bool = False) -> dict[str, float]:
    """With `pooled`, steps are matched with actions once for all the videos."""
    truth, clusters = [], []
    for video, segments in zip(test, found, strict=True):
        actions = [action._replace(label=VERBS.index(action.label)) for action in video.actions]
        truth.append(labels_at(actions, video.features.times))
        clusters.append(labels_at(segments, video.features.times))
    if pooled:
        truth, clusters = [np.concatenate(truth)], [np.concatenate(clusters)]
    return step_scores(truth, clusters) | {
        "steps": np.mean([len({step.label for step in segments}) for segments in found]),
        "segments": np.mean([len(segments) for segments in found]),
    }


def steps(_: Videos, test: Videos, seed: int) -> Rows:
    variants = {method: (7, method) for method in METHODS}
    for name, (count, method) in (variants | {"auto, number chosen": (None, "auto")}).items():
        found = [find_steps(video.features, count, method=method, seed=seed) for video in test]
        yield name, discovery(test, found)


def shared(_: Videos, test: Videos, seed: int) -> Rows:
    """The held-out person's seven recipes share ten verbs and background, but no order."""
    variants = {method: (len(VERBS), method) for method in ("auto", "sticky", "kmeans", "chunks")}
    for name, (count, method) in (variants | {"auto, number chosen": (None, "auto")}).items():
        found = find_shared_steps([v.features for v in test], count, method=method, seed=seed)
        yield name, discovery(test, found, pooled=True)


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


def next_actions(videos: Videos, test: Videos, seed: int) -> Rows:
    yield from evaluate(trained(videos, "next", seed, 60), test)["next"].items()


def backpack(videos: Videos, test: Videos, seed: int) -> Rows:
    """Segmentation from a few labelled videos, after two other tasks were learned from them all."""
    support = trained(videos, ["action", "boundary"], seed, 40)
    scrambled, real = deepcopy(support), support.prototypes
    noise = torch.randn(real.shape, generator=torch.Generator().manual_seed(seed))
    scrambled.prototypes = noise * real.std()
    variants: dict[str, dict[str, Any]] = {
        "single task": {},
        "backpack": {"source": support},
        "its backbone alone": {"source": support, "backpack": False},
        "random prototypes": {"source": scrambled},
    }
    order = np.random.default_rng(seed).permutation(len(videos))
    for share in (10, 4):
        few = [videos[index] for index in order[: len(videos) // share]]
        for name, settings in variants.items():
            scores = evaluate(trained(few, "segmentation", seed, 60, **settings), test)
            own = scores["segmentation"]["model"]
            yield name, {f"{key}, {len(few)} videos": own[key] for key in ("accuracy", "F1@0.50")}


@cache
def sentence_vectors() -> torch.Tensor:
    return embed_sentences([f"The person's hands {verb} something." for verb in VERBS])


def _hiero(videos: Videos, test: Videos, seed: int, vectors: torch.Tensor, **settings: Any) -> Rows:
    """Label-supervised: each action's narration is a template sentence made from its verb."""
    narrated, asked = (
        [replace(v, narrations=vectors[[VERBS.index(a.label) for a in v.actions]]) for v in some]
        for some in (videos, test)
    )
    model = trained(narrated, "narration", seed, 30, **settings)
    yield from evaluate(model, asked)["narration"].items()
    rate = 1 / model.config.node_seconds
    inputs = {
        "model": [enriched(model, video.features) for video in test],
        "model's features alone": [
            Features.of(node_features(model, v.features), rate=rate) for v in test
        ],
        "raw features": [video.features for video in test],
    }
    for name, features in inputs.items():
        found = [find_steps(one, 7, seed=seed) for one in features]
        yield name, {"discovery F1": discovery(test, found)["F1"]}


def hiero(videos: Videos, test: Videos, seed: int) -> Rows:
    yield from _hiero(videos, test, seed, sentence_vectors())


def hiero_ablations(videos: Videos, test: Videos, seed: int) -> Rows:
    real = sentence_vectors()
    noise = torch.randn(real.shape, generator=torch.Generator().manual_seed(seed))
    variants = {
        "no threads": _hiero(videos, test, seed, real, thread_weight=0, threads=1),
        "random vectors for text": _hiero(
            videos, test, seed, noise / noise.norm(dim=1, keepdim=True)
        ),
    }
    for name, rows in variants.items():
        yield from ((name, scores) for method, scores in rows if method == "model")


# Each experiment, with its number of seeds.
EXPERIMENTS = {
    **dict.fromkeys((steps, shared, segmentation), 3),
    **dict.fromkeys((ablations, moments, next_actions, backpack, hiero, hiero_ablations), 1),
}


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
