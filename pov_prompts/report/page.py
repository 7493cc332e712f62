"""An evaluation as one HTML page that needs no network and no scripts."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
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
from pov_prompts.report.tables import SYNTHETIC, score_notes, score_rows
from pov_prompts.runs.evaluate import Evaluation
from pov_prompts.runs.run import Run

EXAMPLES = 6
"""Of right predictions, and again of wrong ones."""

_FRAMES, _SIDE = 12, 240


def render_page(
    run: Run,
    evaluation: Evaluation,
    run_name: str,
    manifest: Path,
    before: Mapping[int, int] | None = None,
) -> str:
    """The page's text. Videos are named from the manifest's folder, never by an absolute path.

    `before` is what `before_adapting` gives. Those rows are compared with it.
    """
    rows, outputs, classes = evaluation.rows, evaluation.outputs, run.classes
    assert outputs.unprompted is not None
    truths, views = [str(row.label) for row in rows], [row.view for row in rows]
    predicted, unprompted = (
        [classes[index] for index in probabilities.argmax(1).tolist()]
        for probabilities in (outputs.probabilities, outputs.unprompted)
    )

    changes = defaultdict(list)
    for index, guess in (before or {}).items():
        unprompted[index] = classes[guess]
        changes[views[index]].append(
            [one[index] == truths[index] for one in (unprompted, predicted)]
        )

    def examples(right: bool) -> list[dict[str, Any]]:
        members = [i for i, truth in enumerate(truths) if (truth == predicted[i]) == right]
        return [
            _example(rows[i], classes, outputs.probabilities[i].numpy())
            for i in figures.take_turns(views, members, EXAMPLES)
        ]

    scores = evaluation.scores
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
        adapted={view: 100 * np.mean(hits, 0) for view, hits in changes.items()},
        gains=figures.class_gains(truths, unprompted, predicted),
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
