"""The errors that users can act on, and helpers to quote their input in messages."""

import re
from collections.abc import Iterable

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape terminal control characters, and surrogates, which UTF-8 cannot encode."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class InputError(ValueError):
    """Something the user gave is wrong. The message says what, where, and what to do next."""

    def __str__(self) -> str:
        return printable(super().__str__())


class TrainingError(RuntimeError):
    """Training cannot go on. The last good state is kept."""


def brief(value: object) -> str:
    """Shorten a library's error, or a value from an untrusted file, to one line."""
    text = " ".join(str(value)[:1000].split())
    return text if len(text) <= 400 else text[:400] + "..."


def listed(names: Iterable[object], most: int = 12) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more or "none"
