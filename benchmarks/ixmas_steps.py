"""Does `features`, followed by `steps`, recover the order of actions in a long video?

    python benchmarks/ixmas_steps.py RUN test.csv

Each video joins one `subject`'s clips from one camera: some actions in a shuffled order, with all
takes of an action in a row. So the videos are real footage with artificial cuts.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np

from pov_prompts.data.manifest import Row, read_manifest
from pov_prompts.runs.features import extract_features
from pov_prompts.runs.run import Run
from pov_prompts.temporal import Features, find_steps
from pov_prompts.temporal.metrics import step_scores
from pov_prompts.temporal.segments import labels_at

FPS = 23


def join(clips: list[Path], out: Path) -> np.ndarray:
    """Write the clips end to end, and return which of them each frame came from."""
    truth = []
    with av.open(out, "w") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"crf": "12"})
        stream.width, stream.height = 48, 64
        for index, clip in enumerate(clips):
            with av.open(clip) as source:
                for frame in source.decode(video=0):
                    pixels = frame.to_ndarray(format="rgb24")
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
                    truth.append(index)
        container.mux(stream.encode())
    return np.array(truth)


def in_order(truth: np.ndarray, found: np.ndarray) -> int:
    """How many actions get a step of their own, in the true order.

    An action's step is the one that covers most of it. Steps are numbered as they first appear, so
    this is the most actions, adjacent or not, whose steps rise.
    """
    steps = [np.bincount(found[truth == action]).argmax() for action in np.unique(truth)]
    longest: list[int] = []
    for step in steps:
        longest.append(
            1 + max((n for n, s in zip(longest, steps, strict=False) if s < step), default=0)
        )
    return max(longest)


def measure(run: Run, rows: list[Row], actions: list[str]) -> Iterator[tuple[str, int, float]]:
    """Join one person's `rows` in the order of `actions`. Gives each method's count and step F1."""
    clips = [
        (step, row.video) for step, name in enumerate(actions) for row in rows if row.label == name
    ]
    with tempfile.TemporaryDirectory() as folder:
        video, saved = Path(folder, "long.mp4"), Path(folder, "long.safetensors")
        truth = np.array([step for step, _ in clips])[join([path for _, path in clips], video)]
        extract_features(run, video, saved, view=run.views_of(rows)[0])
        features = Features.load(saved)
    for method in ("sticky", "ordered", "kmeans", "chunks"):
        steps = find_steps(features, len(actions), method=method)
        found = labels_at(steps, (np.arange(len(truth)) + 0.5) / FPS)
        yield method, in_order(truth, found), step_scores([truth], [found])["F1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("manifest", type=Path)
    options, results = parser.parse_args(), defaultdict(list)
    run, rng, people = Run.load(options.run), np.random.default_rng(0), defaultdict(list)
    for row in read_manifest(options.manifest).select(run.model.views).rows:
        people[row.extra["subject"], row.view].append(row)
    for size in (4, 6, 12):
        for rows in people.values():
            actions = rng.permutation(run.classes)[:size].tolist()
            for method, count, f1 in measure(run, rows, actions):
                results[size, method].append((count, f1))
    print("| Actions | Method | In order, for each video | F1 |\n|---|---|---|---|")
    for (size, method), scores in results.items():
        counts, f1s = zip(*scores, strict=True)
        listing = ", ".join(map(str, counts))
        print(f"| {size} | {method} | {listing} | {np.mean(f1s):.1f} ± {np.std(f1s):.1f} |")


if __name__ == "__main__":
    main()
