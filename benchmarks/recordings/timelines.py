"""The share of time that `predict --timeline` labels rightly. The target is 80% from one camera."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from filming import Scene, events_of

from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.data.sync.windows import spread
from pov_prompts.runs import timeline
from pov_prompts.runs.predict import predict
from pov_prompts.runs.run import Run
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.scores import indices_by


def share_right(scene: Scene, starts: Sequence[float], labels: Sequence[str]) -> float:
    times = (np.arange(len(scene.labels)) + 0.5) / scene.fps
    found = np.array(labels)[np.searchsorted(starts, times) - 1]
    return float(np.mean(found == np.array(scene.labels)))


def segments_right(scene: Scene, result: dict) -> float:
    return share_right(
        scene, *zip(*((s["start"], s["label"]) for s in result["segments"]), strict=True)
    )


def remembering(infer: Callable) -> Callable:
    """Spare the fused timeline from running the windows that each camera's own has just run."""
    known = {}

    def remembered(model, clips, *rest):
        key = tuple((row.video, row.start, row.end) for row in clips.rows)
        if key not in known:
            known[key] = infer(model, clips, *rest)
        return known[key]

    return remembered


def unbroken(source: str, manifest: Manifest) -> None:
    """Score real uncut videos, over the time that their rows label."""
    run, runtime, shares = Run.load(source), Runtime(), defaultdict(lambda: defaultdict(list))
    timeline.infer = remembering(timeline.infer)
    known = [row for row in manifest.rows if row.view in run.model.views]
    for (video, view), places in indices_by([(row.video, row.view) for row in known]).items():
        rows, whole = [known[place] for place in places], [Row(video, view)]
        times = np.array([np.linspace(row.start, row.end, 18)[1:-1] for row in rows])
        truth = np.array([row.label for row in rows])[:, None]
        for name, idle in (("timeline", True), ("timeline, `--no-idle`", False)):
            [result] = timeline.predict_timelines(run, whole, runtime, idle=idle)
            starts, labels = zip(
                *((s["start"], s["label"]) for s in result["segments"]), strict=True
            )
            found = np.array(labels)[np.searchsorted(starts, times) - 1]
            shares[name][view] += (found == truth).mean(1).tolist()
        trimmed = np.array(best_labels(run, rows, runtime))
        shares["trimmed clips"][view] += (trimmed == truth[:, 0]).tolist()
    print("| Method | Camera | Time labelled right (%) | Rows |\n|---|---|---|---|")
    for method, by_view in shares.items():
        for view, values in by_view.items():
            print(f"| {method} | {view} | {100 * np.mean(values):.1f} | {len(values)} |")


def best_labels(run: Run, rows: Sequence[Row], runtime: Runtime) -> list[str]:
    return [result["predictions"][0]["label"] for result in predict(run, rows, runtime)]


def measure(
    source: str, manifest: Manifest, people: Sequence[str], window: float, folder: Path
) -> None:
    run, runtime, rng = Run.load(source), Runtime(), np.random.default_rng(0)
    shares, filmed, spent = defaultdict(lambda: defaultdict(list)), 0.0, 0.0
    timeline.infer = remembering(timeline.infer)
    for person in people:
        events = events_of(manifest, [person])
        for order, sequence in (("as performed", events), ("shuffled", rng.permutation(events))):
            scene, rows = Scene(manifest, sequence), []
            for view in run.model.views:
                rows.append(row := Row(folder / f"{person}-{order}-{view}.mp4", view, event="take"))
                clips = scene.film(row.video, view)
                began = time.process_time()
                [result] = timeline.predict_timelines(run, [row], runtime, window=window)
                filmed, spent = filmed + scene.duration, spent + time.process_time() - began
                shares["timeline"][order].append(segments_right(scene, result))

                spans = np.array(spread(0, scene.duration, window, window / 3))
                labels = best_labels(
                    run, [Row(row.video, view, start=a, end=b) for a, b in spans], runtime
                )
                nearest = np.r_[0, (spans.mean(1)[1:] + spans.mean(1)[:-1]) / 2]
                shares["plain windows"][order].append(share_right(scene, nearest, labels))
                if order == "shuffled":
                    labels = best_labels(run, [scene.rows[e, view] for e in sequence], runtime)
                    starts = np.searchsorted(clips, range(len(labels))) / scene.fps
                    shares["trimmed clips"][order].append(share_right(scene, starts, labels))
            take = {row.view: row.video for row in rows}
            fused = timeline.fused_timeline(
                run, take, runtime, window=window, offsets=[0] * len(take)
            )
            shares["timeline, fused"][order].append(segments_right(scene, fused))
    print("| Method | Order | Time labelled right (%) | Each video |\n|---|---|---|---|")
    for method, by_order in shares.items():
        for order, values in by_order.items():
            each = ", ".join(f"{100 * value:.0f}" for value in values)
            print(f"| {method} | {order} | {100 * np.mean(values):.1f} | {each} |")
    print(f"\nA timeline takes {spent / filmed:.2f} CPU seconds for each second of video.")
