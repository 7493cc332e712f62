"""What the importers share."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pov_prompts._utils.errors import InputError

T = TypeVar("T")


def frame_span(first: int, last: int, fps: float) -> tuple[float, float]:
    """Start and end in seconds of frames `first` to `last`, both included and counted from 0."""
    if not 0 <= first <= last:
        raise InputError(f"frames {first} to {last} (counted from 0) are not a segment")
    return first / fps, (last + 1) / fps


def first_present(*candidates: Path) -> Path:
    """The first path that exists, or else the first."""
    return next((path for path in candidates if path.exists()), candidates[0])


def companion(annotations: Path, name: str) -> Path:
    """A file that is published with `annotations`, in its folder or the one above."""
    folder = annotations.resolve().parent
    if not (path := first_present(folder / name, folder.parent / name)).exists():
        raise InputError(f"{annotations} needs {name} beside it, or in the folder above.")
    return path


def look_up(entries: Mapping[int, T], key: int, what: str) -> T:
    """The entry for an id. `what` names the kind of id and where it should have been listed."""
    if key not in entries:
        raise InputError(f"{key} is not {what}")
    return entries[key]
