"""Labelling a manifest's rows with a run."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pov_prompts.data.dataset import ClipDataset
from pov_prompts.data.manifest import Row, write_manifest
from pov_prompts.data.sync.windows import spread
from pov_prompts.data.video.still import shows_nothing
from pov_prompts.runs.cameras import recognised_views, warn_of_wrong_cameras
from pov_prompts.runs.recordings import long_spans, window_seconds
from pov_prompts.runs.run import Run
from pov_prompts.training.appearance import appearances
from pov_prompts.training.cache import prompts_key
from pov_prompts.training.inference import Outputs, infer
from pov_prompts.training.runtime import Runtime

_CARRIED = ("start", "end", "event", "recording", "label")
_PREDICTED = re.compile(r"(prediction|probability)(_\d+)?")


def infer_rows(
    run: Run,
    rows: Sequence[Row],
    views: Sequence[str | None],
    runtime: Runtime,
    window: float | None,
    clips: ClipDataset | None = None,
    **options: bool,
) -> Outputs:
    """Like `infer`, but a long row gets the mean over windows that cover all of it.

    Args:
        clips: The rows' data set, if the caller wants to read it again from its cache.
    """
    if not (spans := long_spans(run, rows, window)):
        return infer(run.model, clips or run.clips(rows, cache_bytes=0), views, runtime, **options)
    window, pieces, owners = window_seconds(run, window), [], []
    for index, row in enumerate(rows):
        cut = spread(*spans[index], window, window) if index in spans else [(row.start, row.end)]
        pieces += [replace(row, start=start, end=end) for start, end in cut]
        owners += [index] * len(cut)
    clips = run.clips(pieces, cache_bytes=0)
    found = infer(run.model, clips, [views[index] for index in owners], runtime, **options)
    read, places, counts = torch.tensor(owners)[found.indices].unique(True, True, True)

    def mean(table: Tensor) -> Tensor:
        sums = table.new_zeros(len(read), table.shape[1]).index_add_(0, places, table)
        return sums / counts[:, None]

    # Most windows cut through an action, so the best-fitting one says whether it is known.
    best = found.familiarity.new_zeros(len(read)).scatter_reduce(
        0, places, found.familiarity, "amax"
    )
    optional = (None if table is None else mean(table) for table in (found.unprompted, found.looks))
    return Outputs(read, mean(found.features), mean(found.probabilities), best, *optional)


def _with_recognised_views(
    run: Run, clips: ClipDataset, view: str | None, runtime: Runtime, window: float | None
) -> tuple[Outputs, list[str | None]]:
    """The outputs, and the view that each row got. A row with no camera's name may be given one."""
    model, rows = run.model, clips.rows
    views: list[str | None] = run.views_of(rows) if view is None else [view] * len(rows)
    unnamed = [n for n, row in enumerate(rows) if not (view or row.view)]
    looks = bool(unnamed and appearances(model))
    found = infer_rows(run, rows, views, runtime, window, clips, looks=looks)
    if found.looks is None:
        return found, views
    names = recognised_views(run, [rows[n] for n in unnamed], found.looks[unnamed])
    for n, name in zip(unnamed, names, strict=True):
        views[n] = name
    differing = {
        name
        for name in set(names) - {None}
        if model.view_prompts.get(str(name)).corrects
        or prompts_key(model, name) != prompts_key(model, None)
    }
    if again := [n for n in unnamed if views[n] in differing]:
        own = infer_rows(run, [rows[n] for n in again], [views[n] for n in again], runtime, window)
        found.probabilities[again], found.familiarity[again] = own.probabilities, own.familiarity
    return found, views


def predict(
    run: Run,
    rows: Sequence[Row],
    runtime: Runtime,
    *,
    view: str | None = None,
    top: int = 5,
    window: float | None = None,
) -> list[dict[str, Any]]:
    """The likeliest labels for each row, best first. `view` overrides the rows' own.

    A row far longer than the run's training clips, or longer than `window` seconds if that is
    given, gets the mean over windows that cover all of it.
    """
    warn_of_wrong_cameras(run, rows, runtime, view)
    clips = run.clips(rows)
    found, views = _with_recognised_views(run, clips, view, runtime, window)
    best, results = found.probabilities.topk(min(top, len(run.classes))), {}
    for n in clips.decoding_order():
        row, used = rows[n], views[n]
        ranking = [
            {"label": run.classes[index], "probability": share}
            for index, share in zip(best.indices[n].tolist(), best.values[n].tolist(), strict=True)
        ]
        is_none = bool(run.model.refuses(found.familiarity[n], used)) or shows_nothing(
            clips[n]["clip"], ranking[0]["label"] in run.preprocessing.still
        )
        results[n] = {
            "video": str(row.video),
            **{name: cell for name in _CARRIED if (cell := getattr(row, name)) is not None},
            "view": used,
            "predictions": ranking,
            "familiarity": found.familiarity[n].item(),
            "none_of_these": is_none,
        }
    return [results[n] for n in range(len(rows))]


def write_predictions(
    path: Path, rows: Sequence[Row], results: Sequence[dict[str, Any]], *, overwrite: bool = False
) -> None:
    """Write the rows as a manifest, with `predict`'s results for them in more columns."""
    extended = []
    for row, result in zip(rows, results, strict=True):
        cells = {name: cell for name, cell in row.extra.items() if not _PREDICTED.fullmatch(name)}
        for rank, guess in enumerate(result["predictions"], 1):
            suffix = f"_{rank}" * (rank > 1)
            cells[f"prediction{suffix}"] = guess["label"]
            cells[f"probability{suffix}"] = f"{guess['probability']:.6f}"
        cells["none_of_these"] = "yes" if result["none_of_these"] else "no"
        extended.append(replace(row, view=row.view or result["view"] or "", extra=cells))
    columns = ("view", "label", "start", "end", "event")
    write_manifest(path, extended, columns=columns, overwrite=overwrite)
