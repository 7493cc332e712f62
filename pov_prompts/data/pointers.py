"""Recognising the small text files that Git LFS leaves in place of large ones."""

from contextlib import suppress
from pathlib import Path

from pov_prompts._utils.errors import InputError


def refuse_pointer(path: Path) -> None:
    """Raise if `path` is a Git LFS pointer. Any other fault is left for its reader to report."""
    with suppress(OSError):
        small = 0 < path.stat().st_size < 1024  # The limit in Git LFS's specification.
        if small and path.read_bytes().startswith(b"version https://git-lfs"):
            raise InputError(
                f"{path} is a Git LFS pointer, not the file itself. Install Git LFS, and run "
                "`git lfs pull` in its repository."
            ) from None
