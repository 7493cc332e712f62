"""Naming what happens when in a long video, from one camera or several."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.files import PathLike
from pov_prompts.data.manifest import Names, Row
from pov_prompts.data.sync.overlapping import OverlappingClips, Window, aligned_windows
from pov_prompts.data.sync.takes import SyncedVideo, take_of_rows, take_of_videos
from pov_prompts.data.sync.windows import active_spans, row_of, shots
from pov_prompts.data.video.still import is_still
from pov_prompts.runs.cameras import views_for
from pov_prompts.runs.recordings import window_seconds
from pov_prompts.runs.rows import speller
from pov_prompts.runs.run import Run
from pov_prompts.temporal.segments import runs, viterbi_decode
from pov_prompts.training.inference import infer
from pov_prompts.training.runtime import Runtime

IDLE = "(idle)"

SCALES = (2 / 3, 1, 1.5, 2.25)
"""The sliding windows' lengths, as multiples of a training clip's, so that one fits each action."""

STRIDE = 1 / 4
"""The step between windows, as a share of their length."""

SHARPNESS = 4
"""A window's vote is weighted by its top probability to this power, to favour confident ones."""

STEP = 1 / 12
"""The timeline's resolution, and the penalty for a change of label, in training clips' lengths."""

KNOWN = 0.5
"""A segment keeps its label if windows that pass the view's threshold cover this share of it."""


def predict_timelines(
    run: Run,
    rows: Sequence[Row],
    runtime: Runtime,
    *,
    view: str | None = None,
    window: float | None = None,
    idle: bool = True,
) -> list[dict[str, Any]]:
    """Named segments for each row. The rows of an event are synchronised and fused into one.

    Args:
        view: Overrides the rows' own views.
        window: The seconds that an action usually lasts; by default, as in the run's training.
        idle: Label stretches with almost no motion `IDLE`, and give unknown actions the label
            None. Otherwise every segment gets one of the classes.

    Returns:
        For each, its `video`, the `views` used (None is the joint prompt), and `segments` with
        `start`, `end`, `label` and `probability`. Times are those of an event's first video.
    """
    window, events = window_seconds(run, window), defaultdict(list)
    for index, row in enumerate(rows):
        events[row.moment or index].append(row)
    return [
        _timeline(run, take_of_rows(group), runtime, view, window, idle)
        for group in events.values()
    ]


def fused_timeline(
    run: Run,
    videos: Mapping[str, PathLike],
    runtime: Runtime,
    *,
    window: float | None = None,
    offsets: Sequence[float] | None = None,
    fps: float | None = None,
    idle: bool = True,
) -> dict[str, Any]:
    """One timeline, for the first of several videos of one scene, keyed by the run's cameras.

    They are synchronised, unless `offsets` says when each starts. See `predict_timelines`.
    """
    window, spell = window_seconds(run, window), speller(run.model.views)
    names = Names("camera")  # Refuses two spellings of one camera.
    named = {spell(names[name] or ""): video for name, video in videos.items()}
    if unknown := [name for name in named if name not in run.model.views]:
        raise InputError(
            f"The run has no view {listed(unknown)}: its views are {listed(run.model.views)}. "
            "Add the camera with `pov-prompts adapt`."
        )
    return _timeline(run, take_of_videos(named, offsets, fps), runtime, None, window, idle)


def _timeline(
    run: Run,
    take: Sequence[SyncedVideo],
    runtime: Runtime,
    view: str | None,
    window: float,
    idle: bool,
) -> dict[str, Any]:
    main, rows = take[0], [camera.row for camera in take]
    views = views_for(run, rows, runtime, view)
    parts = [shots([camera], window, skip_idle=idle) for camera in take]
    grid = np.append(np.arange(main.start, main.end, STEP * window), main.end)
    marks = [grid, *(np.ravel(spans) for spans in parts)]
    edges = np.unique(np.concatenate(marks).clip(main.start, main.end).round(3))
    middles, widths = (edges[1:] + edges[:-1]) / 2, np.diff(edges)

    # The last column is for idle stretches.
    votes = np.zeros((len(middles), len(run.classes) + 1), np.float32)
    moving, known = np.full((2, len(middles)), not idle)
    scales = (1,) if run.preprocessing.rate else SCALES  # Other lengths would change that rate.
    lengths = [scale * window for scale in scales]
    for camera, used, stretches in zip(take, views, parts, strict=True):
        windows = [
            one
            for stretch in stretches
            for one in aligned_windows(stretch, lengths, run.preprocessing.num_frames, STRIDE)
            if one.covered[0] < main.end and main.start < one.covered[1]
        ]
        active = active_spans(camera, window)
        if idle and camera.recording.motion.activity.still and camera.end - camera.start >= window:
            # Idle stretches are found relative to the typical motion, which is zero here.
            clips = _clips(run, camera, windows)
            windows = [one for n, one in enumerate(windows) if not is_still(clips[n]["clip"])]
            active = [(max(a, c), min(b, d)) for a, b in active for _, (c, d) in windows]
        if windows:
            own, is_known = _votes(run, camera, used, windows, middles, runtime)
            votes[:, :-1] += own
            known |= is_known
        for span in active:
            moving[slice(*middles.searchsorted(span))] = True
    votes[~moving, -1] = 1
    shares = votes / votes.sum(1, keepdims=True).clip(min=1e-30)

    labels, names = viterbi_decode(shares * widths[:, None], STEP * window), [*run.classes, IDLE]
    segments = []
    for first, last, label, _ in runs(labels):
        cells = slice(int(first), int(last))
        is_known = (
            label == len(run.classes) or np.average(known[cells], None, widths[cells]) >= KNOWN
        )
        segments.append(
            {
                "start": float(edges[cells.start]),
                "end": float(edges[cells.stop]),
                "label": names[label] if is_known else None,
                "probability": round(
                    float(np.average(shares[cells, label], None, widths[cells])), 3
                ),
            }
        )
    return {"video": str(main.row.video), "views": views, "segments": segments}


def _clips(run: Run, camera: SyncedVideo, windows: Sequence[Window]) -> OverlappingClips:
    shape, rows = run.preprocessing, [row_of(camera, window.shown) for window in windows]
    return OverlappingClips(rows, shape.num_frames, shape.size, crop=shape.crop)


def _votes(
    run: Run,
    camera: SyncedVideo,
    view: str | None,
    windows: Sequence[Window],
    times: np.ndarray,
    runtime: Runtime,
) -> tuple[np.ndarray, np.ndarray]:
    """For each time, the mean weighted probabilities `[T, K]` of the windows that cover it.

    Also gives `[T]`: whether any of those windows passes the view's threshold for known actions.
    """
    clips, spans = _clips(run, camera, windows), [window.covered for window in windows]
    found = infer(run.model, clips, [view] * len(clips), runtime)
    passes = (~run.model.refuses(found.familiarity, view)).tolist()
    votes, counts = np.zeros((len(times), len(run.classes)), np.float32), np.zeros((len(times), 1))
    known, places = np.zeros(len(times), bool), times.searchsorted(spans)
    for (first, last), shares, passed in zip(
        places, found.probabilities.numpy(), passes, strict=True
    ):
        known[first:last] |= passed
        votes[first:last] += shares * shares.max() ** SHARPNESS
        counts[first:last] += 1
    return votes / counts.clip(min=1), known
