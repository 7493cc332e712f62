"""What the importers share."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PureWindowsPath

from pov_prompts._utils.errors import InputError, brief, printable
from pov_prompts.data.manifest import name_key
from pov_prompts.data.video.frame_names import PICTURES


def frame_span(first: int, last: int, fps: float) -> tuple[float, float]:
    """Start and end in seconds of frames `first` to `last`, both included and counted from 0."""
    if not 0 <= first <= last:
        raise InputError(f"frames {first} to {last} (counted from 0) are not a segment")
    return first / fps, (last + 1) / fps


def first_present(*candidates: Path) -> Path:
    """The first path that exists, or else the first."""
    return next((path for path in candidates if path.exists()), candidates[0])


def footage_from_start(*candidates: Path) -> Path:
    """`first_present`, but a folder of frames must have frame 0 or 1, or its times would shift."""
    path = first_present(*candidates)
    if not path.is_dir():
        return path
    with os.scandir(path) as entries:  # One name shows the pattern, and there may be millions.
        names = (e.name for e in entries if e.name.lower().endswith(PICTURES) and e.name[0] != ".")
        parts = re.fullmatch(r"(.*?)(\d+)(\D*)", next(names, ""))
    if parts:
        before, digits, after = parts.groups()
        firsts = (f"{before}{n:0{width}}{after}" for n in (0, 1) for width in (1, len(digits)))
        if not any((path / name).exists() for name in firsts):
            raise InputError(
                f"{path} has no frame 0 or 1, so it does not begin where the annotations do. "
                "Extract the whole recording"
            )
    return path


def companion(annotations: Path, name: str) -> Path:
    """A file that is published with `annotations`, in its folder or the one above."""
    folder = annotations.resolve().parent
    if not (path := first_present(folder / name, folder.parent / name)).exists():
        raise InputError(f"{annotations} needs {name} beside it, or in the folder above.")
    return path


def look_up[T](entries: Mapping[int, T], key: int, what: str) -> T:
    """The entry for an id. `what` names the kind of id and where it should have been listed."""
    if key not in entries:
        raise InputError(f"{key} is not {what}")
    return entries[key]


def inside(root: Path, name: str) -> Path:
    """The path that an annotation file gives, which must not lead out of `root`."""
    parsed = PureWindowsPath(name)  # This knows both kinds of slash, and drives.
    if parsed.anchor or ".." in parsed.parts:
        raise InputError(f"The path {name!r} leads out of {root}.")
    return root.joinpath(*parsed.parts)


def label_speller() -> Callable[[str], str | None]:
    """Makes free text fit to be a label: on one line, and spelt as it first was."""
    first: dict[str, str] = {}

    @cache
    def spell(text: str) -> str | None:
        label = printable(" ".join(text.split()))
        return first.setdefault(name_key(label), label) or None

    return spell


@contextmanager
def laid_out_as(place: object, kind: str, *errors: type[Exception]) -> Iterator[None]:
    """Turn a missing key or a value of the wrong type into a message that names the `place`."""
    wrong = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
    try:
        yield
    except InputError:
        raise
    except wrong + errors as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else brief(error)
        raise InputError(f"{place} is not laid out as {kind}: {cause}.") from None
