"""The box file: where the hands and the handled object are in one video."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.files import PathLike, check_size, new_file
from pov_prompts.data.table import open_text
from pov_prompts.data.video.timing import ROUNDING, Size, VideoReader, stamp

ROLES = ("left_hand", "right_hand", "object")
MAX_BYTES = 2**29
OVERHANG = 0.5
"""How far a box may reach outside the picture, as a share of its width or height."""


@dataclass(frozen=True, eq=False)
class Boxes:
    """Boxes in the upright picture. Frame k lasts from k / fps to (k + 1) / fps seconds.

    Attributes:
        frames: `[N]` ascending frame numbers, from 0. Frames that are left out have no boxes.
        corners: `[N, 3, 4]`: x1, y1, x2, y2 for each of `ROLES`, as shares of the picture's width
            and height; NaN where a role is absent.
        size: The height and width of the picture that they were drawn on, if known.
    """

    fps: float
    frames: np.ndarray
    corners: np.ndarray
    size: Size | None = None

    def __post_init__(self) -> None:
        if not 0 < self.fps < 1e6:
            raise InputError(f"'fps' is {self.fps}, but must be a frame rate above 0")
        if self.corners.shape != (len(self.frames), len(ROLES), 4):
            raise InputError(f"expected corners [{len(self.frames)}, 3, 4]: {self.corners.shape}")
        corners = self.corners
        faults = {
            "is negative, repeated or out of order": np.diff(self.frames, prepend=-1) <= 0,
            "has a box far outside the picture. Check the units and the picture's size": (
                np.abs(corners - 0.5) > 0.5 + OVERHANG
            ),
            "has a box that ends before it starts. Boxes are x1, y1, x2, y2": (
                corners[..., 2:] < corners[..., :2]
            ),
        }
        for fault, where in faults.items():
            if where.any():
                raise InputError(f"frame {self.frames[where.nonzero()[0][0]]} {fault}")

    @classmethod
    def from_pixels(cls, fps: float, frames: Any, corners: Any, size: Size) -> Boxes:
        """Make boxes from corners in pixels of a picture whose height and width are `size`."""
        return cls(fps, np.asarray(frames), np.asarray(corners) / np.tile(size[::-1], 2), size)

    def at(self, times: np.ndarray) -> np.ndarray:
        """The corners `[T, 3, 4]` at each time, in seconds from the video's first frame."""
        wanted = np.floor(np.add(times, ROUNDING) * self.fps)
        result = np.full((len(wanted), len(ROLES), 4), np.nan)
        first, after = (np.searchsorted(self.frames, wanted, side) for side in ("left", "right"))
        result[first < after] = self.corners[first[first < after]]
        return result


def read_boxes(path: PathLike) -> Boxes:
    """Read a box file. Recent ones are remembered until they change."""
    path = Path(path)
    return _read(path, stamp(path))


def check_boxes(path: Path, video: VideoReader) -> None:
    """Raise unless `path` is a box file that could belong to `video`."""
    boxes = read_boxes(path)
    video.require_rate()
    height, width = video.size
    if boxes.size and abs(boxes.size[1] * height / (boxes.size[0] * width) - 1) > 0.05:
        raise InputError(
            f"{path} is for a picture {boxes.size[1]} wide and {boxes.size[0]} high, but upright "
            f"{video.path} is {width} wide and {height} high."
        )
    if len(boxes.frames) and (last := boxes.frames[-1] / boxes.fps) > video.duration + 1:
        raise InputError(
            f"{path} has boxes at {last:g} s, but {video.path} lasts {video.duration:g} s. "
            "Check the box file's 'fps'."
        )


@lru_cache(maxsize=256)
def _read(path: Path, version: int) -> Boxes:
    check_size(path, MAX_BYTES)
    with open_text(path) as file:
        text = file.read()
    try:
        return _parse(json.loads(text, object_pairs_hook=_unique))
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is not a valid box file: {error}.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise InputError(f"a key is given twice among {listed(key for key, _ in pairs)}")
    return result


def _is_number(value: object) -> bool:
    return type(value) in (int, float) and value == value


def _parse(document: Any) -> Boxes:
    if not isinstance(document, dict) or not isinstance(document.get("frames"), dict):
        raise InputError("it needs 'frames', an object with an entry for each frame number")
    units, fps = document.get("units"), document.get("fps", "")
    if units not in ("pixels", "normalized"):
        raise InputError(f"'units' must be 'pixels' or 'normalized', not {units!r}")
    if not _is_number(fps):
        raise InputError("it needs 'fps', a number: the rate at which its frame numbers count")
    size: Any = (document.get("height"), document.get("width"))
    if units == "normalized" and size == (None, None):
        size = None
    elif not all(_is_number(side) and 1 <= side < 1e6 for side in size):
        raise InputError("it needs the 'width' and 'height' of the picture, in pixels")

    entries = document["frames"]
    corners = np.full((len(entries), len(ROLES), 4), np.nan)
    for index, (frame, roles) in enumerate(entries.items()):
        if not frame.isdecimal() or not isinstance(roles, dict) or roles.keys() - ROLES:
            raise InputError(f"frame {frame!r} must be a number, with boxes for {listed(ROLES)}")
        for role, box in roles.items():
            if box is None:
                continue
            if not (isinstance(box, list) and len(box) == 4 and all(map(_is_number, box))):
                raise InputError(f"frame {frame}: {role} must be four numbers, x1, y1, x2, y2")
            if any(box):  # Many tools write four zeros for no box.
                corners[index, ROLES.index(role)] = box
    frames = np.array(list(map(int, entries)), np.int64)
    order = frames.argsort()
    if units == "normalized":
        return Boxes(fps, frames[order], corners[order], size)
    if 0 < np.nanmax(corners, initial=0) <= 1:
        raise InputError("its units are 'pixels', but no number is above 1. Is it 'normalized'")
    return Boxes.from_pixels(fps, frames[order], corners[order], size)


def write_boxes(path: PathLike, boxes: Boxes, *, overwrite: bool = False) -> None:
    """Write a box file, whole or not at all."""
    with new_file(path, overwrite=overwrite) as staged:
        staged.write_text(box_file_text(boxes), encoding="utf-8")


def box_file_text(boxes: Boxes) -> str:
    """The contents of a box file, in normalized units."""
    document: dict[str, Any] = {"units": "normalized", "fps": float(boxes.fps)}
    if boxes.size:
        document |= {"width": int(boxes.size[1]), "height": int(boxes.size[0])}
    corners = boxes.corners.astype(float).round(6).tolist()
    document["frames"] = {
        int(frame): {r: box for r, box in zip(ROLES, row, strict=True) if all(map(_is_number, box))}
        for frame, row in zip(boxes.frames, corners, strict=True)
    }
    return json.dumps(document) + "\n"
