"""Do `features` and `steps` recover the actions of long videos?

    python benchmarks/ixmas_steps.py RUN test.csv [more.csv] --people s04 s05 s06 --cache FOLDER

Each video joins one `subject`'s clips from one camera, so it is real footage with artificial cuts.
Targets, in F1: 83 with 12 actions; for shared steps, 8 above k-means on all the videos.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import av
import numpy as np

from pov_prompts.data.manifest import Row, read_manifest
from pov_prompts.runs.features import extract_features
from pov_prompts.runs.run import Run
from pov_prompts.temporal import Features, Segment, find_shared_steps, find_steps
from pov_prompts.temporal.segments import labels_at
from pov_prompts.temporal.tasks.metrics import step_scores

FPS = 23
METHODS = ("auto", "ordered", "sticky", "kmeans", "chunks")

Video = tuple[Features, np.ndarray]  # with each frame's action


def join(clips: list[Path], out: Path) -> np.ndarray:
    """Write the clips end to end, and return which of them each frame came from."""
    truth = []
    with av.open(str(out), "w") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"crf": "12"})
        stream.codec_context.width, stream.codec_context.height = 48, 64
        for index, clip in enumerate(clips):
            with av.open(str(clip)) as source:
                for frame in source.decode(video=0):
                    pixels = frame.to_ndarray(format="rgb24")
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
                    truth.append(index)
        container.mux(stream.encode())
    return np.array(truth)


def arranged(rows: list[Row], kind: str, rng: np.random.Generator) -> list[Row]:
    """One person's clips in the order that `kind` names.

    `shuffled` has all takes of each action in a row. `recipe` is the same in one usual order, with
    two swaps of neighbours. `returning` has the takes of six actions in any order.
    """
    actions = sorted({str(row.label) for row in rows})
    order = (np.random.default_rng(0) if kind == "recipe" else rng).permutation(actions).tolist()
    if kind == "returning":
        return [rows[i] for i in rng.permutation(len(rows)) if rows[i].label in order[:6]]
    for place in rng.integers(len(order) - 1, size=2) if kind == "recipe" else ():
        order[place : place + 2] = order[place + 1], order[place]
    return sorted(rows, key=lambda row: order.index(row.label))


def extracted(run: Run, rows: list[Row], saved: Path) -> Video:
    if not saved.with_suffix(".npy").exists():
        with tempfile.TemporaryDirectory() as folder:
            source = join([row.video for row in rows], Path(folder, "long.mp4"))
            view = run.views_of(rows)[0]
            extract_features(run, Path(folder, "long.mp4"), saved, view=view, overwrite=True)
        np.save(
            saved.with_suffix(".npy"), np.array([run.classes.index(r.label) for r in rows])[source]
        )
    return Features.load(saved), np.load(saved.with_suffix(".npy"))


def opening(video: Video, count: int) -> Video:
    """The first `count` actions."""
    features, truth = video
    frames = np.flatnonzero(np.diff(truth, append=-1))[count - 1] + 1
    return features.between(0, frames / FPS), truth[:frames]


def frames(found: list[Segment], truth: np.ndarray) -> np.ndarray:
    return labels_at(found, (np.arange(len(truth)) + 0.5) / FPS)


def one_at_a_time(videos: list[Video], method: str, told: bool = True) -> str:
    scores, counts = [], []
    for features, truth in videos:
        found = find_steps(features, len(set(truth)) if told else None, method=method)
        scores.append(step_scores([truth], [frames(found, truth)])["F1"])
        counts.append(len({step.label for step in found}))
    chosen = "" if told else f" ({min(counts)} to {max(counts)} steps)"
    return f"{np.mean(scores):.1f} ± {np.std(scores):.1f}{chosen}"


def together(videos: list[Video], method: str, told: bool = True) -> str:
    """Steps are matched with actions once for all the videos."""
    features, truths = zip(*videos, strict=True)
    truth, scores = np.concatenate(truths), []
    for seed in range(3):
        found = find_shared_steps(
            features, len(set(truth)) if told else None, method=method, seed=seed
        )
        labels = np.concatenate(list(map(frames, found, truths, strict=False)))
        scores.append(step_scores([truth], [labels])["F1"])
    chosen = "" if told else f" ({labels.max() + 1} steps)"
    return f"{np.mean(scores):.1f} ± {np.std(scores):.1f}{chosen}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("manifests", type=Path, nargs="+")
    parser.add_argument("--people", nargs="+", required=True, help="whom the run has not seen")
    parser.add_argument("--views", nargs="+", help="by default, all of the run's")
    parser.add_argument("--cache", type=Path, required=True, help="keeps this run's features")
    options, takes, videos = parser.parse_args(), defaultdict(list), defaultdict(list)
    run, rng = Run.load(options.run), np.random.default_rng(1)
    for manifest in options.manifests:
        for row in read_manifest(manifest).select(options.views or run.model.views).rows:
            if row.extra["subject"] in options.people:
                takes[f"{row.extra['subject']}-{row.view}"].append(row)
    for kind in ("shuffled", "recipe", "returning"):
        for name, rows in sorted(takes.items()):
            saved = options.cache / f"{kind}-{name}.safetensors"
            videos[kind].append(extracted(run, arranged(rows, kind, rng), saved))
    experiments = {
        "4 actions": (one_at_a_time, [opening(video, 4) for video in videos["shuffled"]]),
        "12 actions": (one_at_a_time, videos["shuffled"]),
        "6 actions that come back": (one_at_a_time, videos["returning"]),
        "shared, one usual order": (together, videos["recipe"]),
        "shared, any order": (together, videos["shuffled"]),
    }
    print(f"| F1 | {' | '.join(METHODS)} | auto, number chosen |" + "\n" + "|---" * 7 + "|")
    for title, (score, some) in experiments.items():
        cells = [*(score(some, method) for method in METHODS), score(some, "auto", told=False)]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
