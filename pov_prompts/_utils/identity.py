"""Telling whether two jobs are the same."""

import hashlib
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path

MOST_BYTES_READ = 2**32


def job_hash(*parts: object) -> str:
    """Hash everything that a result depends on. Each part's `repr` must show its whole value."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=10).hexdigest()


def file_stamps(path: Path) -> list[tuple[str, int, int]]:
    """The name, size and time of last change of a file, or of each file in a folder."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [(file.name, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]


def file_digests(paths: Iterable[Path]) -> dict[Path, str]:
    """For each file or folder, a hash that depends on its content but not on its location.

    If the files total more than `MOST_BYTES_READ`, reading them would take minutes, so their sizes
    and timestamps are hashed instead. A fresh copy then gets another hash.
    """
    files = {path: _own_files(path) for path in dict.fromkeys(paths)}
    sizes = accumulate(file.stat().st_size for group in files.values() for file in group)
    describe = _content if all(size <= MOST_BYTES_READ for size in sizes) else _stamp
    return {
        path: job_hash([(file.relative_to(path).name, describe(file)) for file in group])
        for path, group in files.items()
    }


def _own_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.iterdir() if file.is_file() and file.name[0] != ".")


def _stamp(path: Path) -> object:
    """Size, mtime and ctime. Archives and `cp -p` can preserve mtime, but not ctime."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _content(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
