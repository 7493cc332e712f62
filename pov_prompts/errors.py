"""The errors that users can act on."""

from collections.abc import Iterable


class InputError(ValueError):
    """Something the user gave is wrong. The message says what, where, and what to do next."""


class TrainingError(RuntimeError):
    """Training cannot go on. The last good state is kept."""


def listed(names: Iterable[object], most: int = 12) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more or "none"
