"""An evaluation as one HTML page that needs no network and no scripts."""

import base64
import io
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from pov_prompts._utils.errors import printable
from pov_prompts.data.manifest import Row
from pov_prompts.data.video.opening import open_row
from pov_prompts.data.video.timing import sample_times
from pov_prompts.report import figures
from pov_prompts.report.tables import SYNTHETIC, before_notes, gain_rows, score_notes, score_rows
from pov_prompts.runs.evaluate import ScoredRows
from pov_prompts.runs.run import Run

EXAMPLES = 6
"""Of right predictions, and again of wrong ones."""

_FRAMES, _SIDE = 12, 240


def render_page(run: Run, evaluation: ScoredRows, run_name: str, manifest: Path) -> str:
    """The page's text. Videos are named from the manifest's folder, never by an absolute path."""
    rows, outputs, scores, classes = (
        evaluation.rows,
        evaluation.outputs,
        evaluation.scores,
        run.classes,
    )
    truths, views = [str(row.label) for row in rows], [row.view for row in rows]
    predicted, earlier = (
        [classes[index] for index in probabilities.argmax(1).tolist()]
        for probabilities in (outputs.probabilities, evaluation.before)
    )
    compared = [view for view, entry in scores["views"].items() if "before" in entry]
    shown = [index for index, view in enumerate(views) if view in compared or not compared]

    def examples(right: bool) -> list[dict[str, Any]]:
        members = [i for i, truth in enumerate(truths) if (truth == predicted[i]) == right]
        return [
            _example(rows[i], classes, outputs.probabilities[i].numpy())
            for i in figures.take_turns(views, members, EXAMPLES)
        ]

    notes = score_notes(scores)
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = files("pov_prompts.report").joinpath("page.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        title=f"{run_name} on {manifest.name}",
        table=score_rows(scores),
        notes=notes,
        warnings=[note for note in notes if note == SYNTHETIC or note.startswith("Leak:")],
        compared=compared,
        before_table=gain_rows(scores, "before"),
        before_notes=before_notes(scores),
        gains=figures.class_gains(*([x[i] for i in shown] for x in (truths, earlier, predicted))),
        is_cropped=run.preprocessing.crop,
        confusion=figures.confusion(truths, predicted),
        places=figures.feature_map(outputs.features.numpy(), views),
        views=views,
        truths=truths,
        colors=figures.colors,
        grey=figures.GREY,
        examples={"Right": examples(True), "Wrong": examples(False)},
    )
    return printable(page)


def _example(row: Row, classes: Sequence[str], probabilities: np.ndarray) -> dict[str, Any]:
    best = np.argsort(-probabilities, kind="stable")[:3]
    return {
        "row": row,
        "name": row.name,
        "picture": _animation(row),
        "predictions": [(classes[index], 100 * probabilities[index]) for index in best],
    }


def _animation(row: Row) -> str:
    """The clip as a looping WebP picture in a data URL. A long clip plays faster."""
    with open_row(row) as video:
        start, end = video.span(row.start, row.end)
        scale = min(1, _SIDE / max(video.size))
        height, width = (max(1, round(side * scale)) for side in video.size)
        times = sample_times(start, end, np.full(_FRAMES, 0.5)).tolist()
        first, *rest = map(Image.fromarray, video.read(times, (height, width)))
    milliseconds = round(np.clip(1000 * (end - start) / _FRAMES, 80, 400))
    buffer = io.BytesIO()
    first.save(buffer, "WEBP", save_all=True, append_images=rest, duration=milliseconds, loop=0)
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()
