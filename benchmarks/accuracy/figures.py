"""The README's picture and chart, from the same run as the `frozen` tables."""

import matplotlib.pyplot as plt
from camera import NEW, START, Camera
from sets import of

from pov_prompts import evaluate
from pov_prompts.data.video.opening import open_row
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.training.intervals import accuracy_interval

CAMERAS = {
    "rig head": "Head camera\n(simulated rig)",
    "droid wrist": "Robot's wrist\n(DROID)",
    "ixmas cam4": "Overhead\n(IXMAS)",
}
BARS = {
    START: ("No footage", "#b8bec7"),
    "unlabelled": ("Unlabelled clips", "#9ecae1"),
    "suggested labels": ("One label a class", "#4292c6"),
    "synchronised": ("Synchronised clips, no labels", "#08519c"),
}
RIGHT, WRONG = "#1a7f37", "#cf222e"


def draw_chart(results, path):
    figure, axes = plt.subplots(figsize=(8, 2.9), layout="constrained")
    columns = results.columns(CAMERAS)
    for place, column in enumerate(columns):
        for number, (row, (name, colour)) in enumerate(BARS.items()):
            found, x = results.hits[row, column], place + (number - 1.5) / 5
            top1 = 100 * sum(found.values()) / len(found)
            ends = accuracy_interval([*found.values()], [key[0] for key in found])
            axes.bar(x, top1, 0.19, color=colour, label=None if place else name)
            axes.vlines(x, 100 * ends[0], 100 * ends[1], "black", linewidth=1)
            axes.text(x, 100 * ends[1] + 1.5, f"{top1:.0f}", ha="center")
    axes.set_xticks(range(len(columns)), [CAMERAS[column] for column in columns])
    axes.set(ylabel="Top-1 on the new camera (%)", ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False)
    figure.savefig(path, dpi=110)


def draw_moment(bench, fold, path):
    """The first scored take that the head camera gets wrong before adapting and right after."""
    run = bench.run(fold.source_rows, TrainSettings())
    camera = Camera.of(run, fold, "head")

    def guesses(rows, view):
        found = evaluate(
            run.model, run.inputs(rows), [r.label for r in rows], view, precision="auto"
        )
        return [run.classes[number] for number in found.predictions]

    camera.adapt(camera.every, camera.every)
    takes = zip(camera.test, guesses(camera.test, None), guesses(camera.test, NEW), strict=True)
    head, before, after = next(take for take in takes if take[1] != take[2] == take[0].label)
    panels = []
    for view in fold.sources:
        [row] = [row for row in of(fold.test, view) if row.event == head.event]
        panels.append((row, f"Fixed camera: {view}", guesses([row], view)[0]))
    panels += [(head, "Head camera, before", before), (head, "Head camera, after", after)]
    figure, cells = plt.subplots(1, len(panels), figsize=(11, 2.35), layout="constrained")
    for axes, (row, title, guess) in zip(cells, panels, strict=True):
        with open_row(row) as video:
            axes.imshow(video.read([0.8 * video.duration])[0], interpolation="lanczos")
        axes.set(xticks=[], yticks=[])
        axes.set_title(title, fontsize=10)
        axes.set_xlabel(guess, color=RIGHT if guess == row.label else WRONG, weight="bold")
    figure.savefig(path, dpi=100)


def draw_figures(results, folds, bench):
    draw_chart(results, bench.figures / "gains.png")
    for fold in (fold for fold in folds if fold.data == "rig"):
        draw_moment(bench, fold, bench.figures / "rig.jpg")
