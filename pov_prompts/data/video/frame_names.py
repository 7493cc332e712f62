"""What the names in a folder of frames say about their order and their times."""

import calendar
import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pov_prompts._utils.errors import InputError

PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
REMEMBERED_FOLDERS = 16_384

_DIGITS = re.compile(r"(\d+)")
_NUMBER = re.compile(r"(\d+)(?:([.,]|(?<=\d{10})[_-])(\d+))?")
"""Digits, and what may be their fraction: after a point, or after a dash that ends a Unix time."""
_DATE = re.compile(r"(?<!\d)(20\d\d)" + r"\D?(\d\d)" * 2 + r"\D{0,4}(\d\d)" + r"\D?(\d\d)" * 2)
_UNIX_SECONDS = range(1_000_000_000, 2_200_000_000)
"""The years 2001 to 2039."""


class Listing(NamedTuple):
    """A folder's frames in order.

    Attributes:
        name: Gives the file name at a position.
        numbers: Each frame's number less the first one's; None if they count up by one, or if it
            is not `clear` which of the numbers in a name is the frame's.
        unit: The seconds that one step of the numbers stands for, if they are a clock's.
        decimal: Whether they had a decimal point, and so cannot be a count.
    """

    length: int
    name: Callable[[int], str]
    numbers: np.ndarray | None = None
    clear: bool = True
    unit: float | None = None
    decimal: bool = False

    def times(self, fps: float | None) -> np.ndarray | None:
        """Each frame's seconds, or None if that takes an `fps` and there is none."""
        if self.numbers is not None and self.unit:
            return self.numbers * self.unit
        if fps is None:
            return None
        if not self.clear:
            raise InputError("hold several numbers that change. Keep one")
        if self.numbers is None:
            return np.arange(self.length) / fps
        steps = np.diff(self.numbers)
        step = float(np.median(steps))
        even = not self.decimal and not (steps % steps.min()).any()
        # Are the numbers timestamps? If so, `fps` steps add up to a power of ten, such as 1,000 ms.
        # Keeping every 30th frame at 30 fps comes close too (900), so evenly spaced numbers must
        # match more tightly.
        per_second = 10.0 ** round(math.log10(step * fps))
        close = abs(step * fps / per_second - 1) < (0.05 if even else 0.25)
        if close and (self.decimal or per_second >= 1000):
            return self.numbers / per_second
        if not self.decimal and steps.min() < (fps + 1 if even else 8):
            return self.numbers / fps
        raise InputError(
            f"are neither frame numbers nor times at {fps:g} frames a second. Correct 'fps', or "
            "number the frames 0, 1, 2"
        )


def picture_names(folder: Path) -> list[str]:
    """The names of a folder's pictures, in alphabetical order. Hidden files are left out."""
    try:
        names = os.listdir(folder)  # noqa: PTH208 (a Path for each frame is slow)
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    names = sorted(name for name in names if name.lower().endswith(PICTURES) and name[0] != ".")
    if not names:
        raise InputError(f"{folder} has no picture: it holds no {', '.join(PICTURES)} file.")
    return names


@lru_cache(maxsize=REMEMBERED_FOLDERS)
def list_frames(folder: Path, version: int) -> Listing:
    """List a folder, or give the listing from last time if its `version` is the same."""
    names = picture_names(folder)
    if pattern := _counting_pattern(names):
        return Listing(len(names), pattern)
    try:
        return _order(names)
    except InputError as error:
        raise InputError(f"the frames in {folder} have no clear order: {error}.") from None


def _counting_pattern(names: list[str]) -> Callable[[int], str] | None:
    """A function from position to name, if the names' last number counts up by one.

    The names then need not be stored, which matters for data sets with millions of frames.
    """
    if len(parts := _DIGITS.split(names[0])) < 3:
        return None
    before, first, width, after = "".join(parts[:-2]), int(parts[-2]), len(parts[-2]), parts[-1]

    def name(index: int) -> str:
        return before + str(first + index).zfill(width) + after

    return name if names == list(map(name, range(len(names)))) else None


class _Column(NamedTuple):
    """One of the numbers in each name, times 10 to the power of its decimal `places`."""

    values: list[int]
    places: int = 0

    @property
    def unit(self) -> float | None:
        """Seconds to a step, if these are Unix times in seconds or in thousandths, and so on."""
        powers = range(self.places, self.places + 10, 3)
        return next((10.0**-p for p in powers if self.values[0] // 10**p in _UNIX_SECONDS), None)


def _order(names: list[str]) -> Listing:
    stems = [_DATE.sub(_unix_time, name.rpartition(".")[0]) for name in names]
    found = [_NUMBER.findall(stem) for stem in stems]
    if [] in found:
        raise InputError(f"{names[found.index([])]!r} has no number")
    columns = [column for parts in zip(*found, strict=False) for column in _columns(parts)]
    keys = list(zip(*(column.values for column in columns), strict=True))
    order = sorted(range(len(names)), key=keys.__getitem__)
    for before, after in pairwise(order):
        if keys[before] == keys[after]:
            raise InputError(f"{names[after]!r} has the same number as {names[before]!r}")
        if _NUMBER.sub("0", stems[before]).lower() != _NUMBER.sub("0", stems[after]).lower():
            raise InputError(f"{names[after]!r} and {names[before]!r} differ in more than numbers")
    listing = Listing(len(names), [names[index] for index in order].__getitem__)

    changing = [column for column in columns if len(set(column.values)) > 1]
    clocks = [c for c in changing if c.unit and len(set(c.values)) == len(names)]
    if not clocks and len(changing) != 1:
        return listing._replace(clear=not changing)
    column = (clocks or changing)[0]
    numbers = np.array([column.values[index] - column.values[order[0]] for index in order], float)
    steps = np.diff(numbers)
    if (steps <= 0).any():
        raise InputError(f"the time goes back at {listing.name(int(steps.argmin()) + 1)!r}")
    counts = not column.places and np.median(steps) == 1
    if counts and steps.max() == 1:
        return listing
    unit = None if counts else column.unit
    return listing._replace(numbers=numbers, unit=unit, decimal=column.places > 0)


def _unix_time(date: re.Match[str]) -> str:
    """Spell a date and time of day as seconds. Digits that run on are their fraction."""
    with suppress(ValueError):
        seconds = calendar.timegm(datetime(*map(int, date.groups())).timetuple())  # type: ignore[arg-type]
        return f"{seconds}{'.' * date.string[date.end() :][:1].isdigit()}"
    return date[0]


def _columns(parts: Sequence[tuple[str, str, str]]) -> list[_Column]:
    """Read one match of `_NUMBER` from every name, as a decimal or as two whole numbers."""
    wholes, marks, fractions = zip(*parts, strict=True)
    first = _Column(list(map(int, wholes)))
    if not any(fractions):
        return [first]
    second = _Column([int(digits or 0) for digits in fractions])
    point = not {".", ","}.isdisjoint(marks)
    # Is the second number a fraction? Where its length varies, a fraction may start with a zero but
    # not end with one, and a whole number may end with a zero but not start with one.
    shortest = min(map(len, fractions))
    longer = [digits for digits in fractions if len(digits) > shortest]
    is_float = any(digits[0] == "0" for digits in longer)
    is_whole = any(digits[-1] == "0" and digits != "0" for digits in longer)
    in_order = sorted(zip(first.values, second.values, strict=True))
    rises = [after[1] - before[1] for before, after in pairwise(in_order)]
    can_count = not point or len(set(wholes)) == 1
    if not is_float and (is_whole or (can_count and (not rises or np.median(rises) == 1))):
        return [first, second]
    if longer and not (is_float or point):
        raise InputError(f"in {''.join(parts[0])!r}, the last digits may be a fraction or not")
    if not longer and can_count and first.values[0] and not first.unit:
        return [first, second]  # Such as cam1.0005
    places = max(map(len, fractions))
    return [_Column([int(w + f.ljust(places, "0")) for w, _, f in parts], places)]
