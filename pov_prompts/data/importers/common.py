"""What the importers share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import TypeVar

from pov_prompts._utils.errors import InputError, brief, printable
from pov_prompts.data.manifest import name_key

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
