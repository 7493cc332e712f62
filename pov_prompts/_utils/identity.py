"""Telling whether two jobs are the same."""

import hashlib
from pathlib import Path


def job_hash(*parts: object) -> str:
    """A name for everything that a result depends on. Each part must have a faithful `repr`."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=10).hexdigest()


def file_stamps(path: Path) -> list[tuple[str, int, int]]:
    """The name, size and time of last change of a file, or of each file in a folder."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [(file.name, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
