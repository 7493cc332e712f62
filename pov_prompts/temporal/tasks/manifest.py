"""Manifests of labelled segments, whose `video` column names feature files."""

from collections import defaultdict
from dataclasses import replace

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.files import PathLike
from pov_prompts.data.manifest import Names, Row, read_manifest
from pov_prompts.data.video.timing import OVERRUN
from pov_prompts.temporal.features.rows import Features
from pov_prompts.temporal.features.text import embed_sentences
from pov_prompts.temporal.segments import Segment
from pov_prompts.temporal.tasks.samples import Video


@cpu_by_default()
def read_videos(
    path: PathLike,
    *,
    rate: float | None = None,
    text_encoder: str | None = None,
    channels: int | None = None,
    pairs: bool | None = None,
) -> list[Video]:
    """Read a row per action into a `Video` per feature file. Time without a row is background.

    Args:
        rate: Rows a second, for files that hold no times and have no `fps` cell.
        text_encoder: Embeds each row's `text`, or else its label, as its narration.
        channels: The width that the features must have; by default, that of the first file.
        pairs: Whether actions are `(verb, noun)` pairs; by default, if every row gives both.
    """
    by_video = defaultdict(list)
    for row in read_manifest(path, require_view=False).rows:
        by_video[row.video].append(row)
    narrations_by_video = [
        sorted((row for row in rows if _name(row)), key=lambda row: row.start or 0)
        for rows in by_video.values()
    ]
    labelled = [row for rows in narrations_by_video for row in rows]
    if not labelled:
        raise InputError(f"{path} has no labels. Give a 'label', a 'verb' and 'noun', or a 'text'.")
    unpaired = [row for row in labelled if not (row.verb and row.noun)]
    if pairs and unpaired:
        raise InputError(
            unpaired[0].locate("the model needs a 'verb' and a 'noun' for each action.")
        )
    pairs = not unpaired if pairs is None else pairs

    videos, activities = [], Names("activity")
    for rows, actions in zip(by_video.values(), narrations_by_video, strict=True):
        features = _features(rows, rate, channels)
        channels = features.values.shape[1]
        if len(actions) > 1 and (untimed := [r for r in actions if None in (r.start, r.end)]):
            raise InputError(
                untimed[0].locate("each of a video's actions needs a start and an end.")
            )
        segments = [_segment(row, features, pairs) for row in actions]
        videos.append(
            Video(
                features,
                segments,
                _shared(rows, "activity", [_activity(r, activities) for r in rows]),
            )
        )
    if text_encoder is None:
        return videos
    vectors = embed_sentences(
        [row.extra.get("text") or _name(row) for row in labelled], text_encoder
    )
    split = vectors.split([len(rows) for rows in narrations_by_video])
    return [replace(video, narrations=own) for video, own in zip(videos, split, strict=True)]


def _name(row: Row) -> str:
    """The row's label. Rows that have only a `text` all share the label "narrated"."""
    return row.label or ("narrated" if row.extra.get("text") else "")


def _activity(row: Row, names: Names) -> str | None:
    try:
        return names[row.extra.get("activity", "")]
    except InputError as error:
        raise InputError(row.locate(f"{error}.")) from error


def _shared[T](rows: list[Row], column: str, cells: list[T | None]) -> T | None:
    """The one value that a video's rows give in a column."""
    values = list(dict.fromkeys(filter(None, cells)))
    if len(values) > 1:
        row = rows[cells.index(values[1])]
        raise InputError(
            row.locate(f"{row.video.name} has more than one {column}: {listed(values)}.")
        )
    return values[0] if values else None


def _features(rows: list[Row], rate: float | None, channels: int | None) -> Features:
    rate = _shared(rows, "fps", [row.fps for row in rows]) or rate
    try:
        features = Features.load(rows[0].video, rate=rate)
    except InputError as error:
        raise InputError(rows[0].locate(error)) from error
    if channels not in (None, found := features.values.shape[1]):
        raise InputError(rows[0].locate(f"{rows[0].video} has {found} channels, not {channels}."))
    return features


def _segment(row: Row, features: Features, pairs: bool) -> Segment:
    start, end = row.start or 0.0, row.end or features.end
    if start >= features.end or end > features.end + OVERRUN + features.spacing:
        raise InputError(
            row.locate(
                f"the segment from {start:g} s to {end:g} s is outside {row.video.name}, which "
                f"lasts {features.end:g} s. Are the times in seconds, and is the rate right?"
            )
        )
    return Segment(start, min(end, features.end), (row.verb, row.noun) if pairs else _name(row))
