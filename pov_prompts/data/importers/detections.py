"""Output of the 100DOH hand and object detector (Shan et al., 2020) as boxes."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts.data.boxes import ROLES, Boxes
from pov_prompts.data.table import Table
from pov_prompts.data.video.timing import Size

COLUMNS = ("x1", "y1", "x2", "y2", "score", "contact", "offset", "dx", "dy", "side")
_SCORE, _CONTACT, _OFFSET, _DX, _DY, _SIDE = range(4, 10)
_OFFSET_SCALE = 10_000
"""Pixels per unit of offset length times direction, as in the detector's own matching."""


def boxes_from_100doh(
    detections: Mapping[int, tuple[Any, Any]], fps: float, size: Size, *, min_score: float = 0.5
) -> Boxes:
    """Keep the surest left and right hand, and the object that the surer touching hand points to.

    Args:
        detections: For each frame number, from 0, the detector's hand rows and its object rows:
            `[N, 10]` with `COLUMNS`, or `None`. Side 0 is left.
        size: Height and width of the pictures that the detector saw.
    """
    frames = sorted(detections)
    corners = np.full((len(frames), len(ROLES), 4), np.nan)
    for frame, chosen in zip(frames, corners, strict=True):
        hands, objects = (_surest_first(rows, min_score, frame) for rows in detections[frame])
        if not np.isin(hands[:, _SIDE], (0, 1)).all():
            raise InputError(f"frame {frame} has a hand whose side is neither 0 nor 1")
        hands = hands[np.sort(np.unique(hands[:, _SIDE], return_index=True)[1])]
        chosen[hands[:, _SIDE].astype(int)] = hands[:, :4]
        touching = hands[hands[:, _CONTACT] > 0]
        if len(touching) and len(objects):
            hand = touching[0]
            aim = _centres(hand) + _OFFSET_SCALE * hand[_OFFSET] * hand[[_DX, _DY]]
            chosen[2] = objects[np.linalg.norm(_centres(objects) - aim, axis=1).argmin(), :4]
    return Boxes.from_pixels(fps, frames, corners, size)


def read_100doh(
    path: Path, fps: float, size: Size, *, first_frame: int = 0, min_score: float = 0.5
) -> Boxes:
    """Read a table with the columns `frame`, `kind` (`hand` or `object`) and `COLUMNS`.

    `first_frame` is the number that the table gives to the video's first frame.
    """
    table = Table(path, ["frame", "kind", *COLUMNS])

    def parse(cells: dict[str, str]) -> tuple[int, bool, list[float]]:
        if (kind := cells["kind"].lower()) not in ("hand", "object"):
            raise InputError(f"the kind is {cells['kind']!r}, but must be 'hand' or 'object'")
        numbers = [table.number(cells[name]) for name in COLUMNS]
        return table.whole(cells["frame"]) - first_frame, kind == "object", numbers

    detections: dict[int, tuple[list, list]] = defaultdict(lambda: ([], []))
    for frame, is_object, numbers in table.parsed(parse):
        detections[frame][is_object].append(numbers)
    try:
        return boxes_from_100doh(detections, fps, size, min_score=min_score)
    except InputError as error:
        raise InputError(f"{path}: {error}.") from None


def _surest_first(rows: Any, min_score: float, frame: int) -> np.ndarray:
    rows = np.empty((0, len(COLUMNS))) if rows is None or not len(rows) else np.asarray(rows, float)
    if rows.shape[1:] != (len(COLUMNS),):
        raise InputError(f"frame {frame} has rows of shape {rows.shape}, not [N, 10]")
    rows = rows[rows[:, _SCORE] >= min_score]
    return rows[np.argsort(-rows[:, _SCORE], kind="stable")]


def _centres(rows: np.ndarray) -> np.ndarray:
    return (rows[..., :2] + rows[..., 2:4]) / 2
