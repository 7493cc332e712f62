"""Writing results atomically, and overwriting an earlier result only when asked.

A writer fills its own staging folder under `PARTIAL`. A single file is then moved into place.
Several files cannot be moved atomically, so their folder is first renamed to end in `.whole`. A
crash before that rename leaves the earlier result untouched. After it, the next reader or writer
finishes the moves.
"""

import errno
import json
import os
import platform
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from pov_prompts._utils.errors import InputError

PathLike = str | os.PathLike[str]

PARTIAL = f".partial-{os.getuid() if os.name == 'posix' else 0}"  # Users may share a folder.
MAX_CONFIG_BYTES = 2**24
MAX_JSON_BYTES = 2**31


def check_size(path: Path, most: int) -> None:
    if path.stat().st_size > most:
        raise InputError(f"{path} is over the limit of {most >> 20:,} MiB for such a file.")


def read_json(path: Path, most: int = MAX_JSON_BYTES) -> dict[str, Any]:
    check_size(path, most)
    try:
        return dict(json.loads(path.read_bytes()))
    except (RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from error


def refuse_existing(*paths: Path, overwrite: bool = False) -> None:
    """Raise if one of `paths` cannot be written, or would replace something.

    Call this before a long job, so that the job does not fail only when it saves.
    """
    for path in {path.parent: path for path in sorted(paths, key=lambda p: len(p.name))}.values():
        _try_writing(path)
    _refuse_replacing(paths, overwrite)


def _try_writing(path: Path) -> None:
    """Try a real write in the nearest existing folder, since permission bits can mislead."""
    nearest = next(filter(os.path.lexists, path.parents), path.parent)
    # Not `tempfile`, which on Windows tries other names for minutes when it is denied.
    folder = nearest / f".trial-{secrets.token_hex(4)}"
    trial = Path(folder, *(part for part in path.relative_to(nearest).parts if part != ".."))
    try:
        folder.mkdir()
        trial.parent.mkdir(parents=True, exist_ok=True)
        trial.touch()
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror} in {nearest}. Choose another place."
        ) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _refuse_replacing(paths: Collection[Path], overwrite: bool) -> None:
    for folder in {path.parent for path in paths}:
        finish_moves(folder)
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path} is a folder, where a file is to go. Choose another place.")
        if path.exists() and not overwrite:
            raise InputError(
                f"{path} already exists. Choose another place, or replace it with --overwrite "
                "(overwrite=True in Python)."
            )


@contextmanager
def new_file(path: PathLike, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` if the block finishes."""
    path = Path(path)
    with new_files(path.parent, [path.name], overwrite=overwrite) as staging:
        yield staging / path.name


@contextmanager
def new_files(
    folder: PathLike, names: Collection[str], *, overwrite: bool = False
) -> Iterator[Path]:
    """Yield a folder in which to write any of `names`; they move to `folder` if the block finishes.

    They move in the order given. Those of `names` that were not written are removed from `folder`,
    and its other files are left alone.
    """
    folder = Path(folder)
    targets = [folder / name for name in names]
    _refuse_replacing(targets, overwrite)
    with _staging(folder) as staging:
        yield staging
        written = [name for name in names if (staging / name).exists()]
        for name in written:
            # safetensors makes files that only their owner can read. The umask should decide.
            (staging / name).chmod(staging.stat().st_mode & 0o666)
            with (staging / name).open("rb+") as file:
                os.fsync(file)
        _refuse_replacing(targets, overwrite)  # Another job may have finished meanwhile.
        if len(written) > 1:
            _move(staging.rename(f"{staging}.whole"), written, folder)
        elif written:
            (staging / written[0]).replace(folder / written[0])
        for name in set(names).difference(written):
            (folder / name).unlink(missing_ok=True)


def finish_moves(folder: Path) -> None:
    """Complete any result in `folder` whose writer was stopped while moving it into place."""
    for whole in _entries(folder / PARTIAL):
        if whole.suffix == ".whole":
            _move(whole, [file.name for file in _entries(whole)], folder)


def _move(whole: Path, names: Iterable[str], folder: Path) -> None:
    for name in names:
        with suppress(FileNotFoundError):  # Another process is finishing the same moves.
            (whole / name).replace(folder / name)
    _discard(whole)


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Yield a staging folder named after this process, after deleting those of dead ones."""
    for other in filter(_abandoned, _entries(folder / PARTIAL)):
        _discard(other)
    folder.mkdir(parents=True, exist_ok=True)
    staging = folder / PARTIAL / f"{_owner()}{os.getpid()}-{secrets.token_hex(4)}"
    try:
        for _ in range(10):
            # Another process may remove the empty parent meanwhile, so retry.
            with suppress(FileExistsError, FileNotFoundError):
                staging.mkdir(parents=True)
                break
        yield staging
    except (SafetensorError, OSError) as error:
        full = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if isinstance(error, OSError) and error.errno not in full:
            raise
        raise OSError(f"Could not write to {folder}: {error}") from error
    finally:
        _discard(staging)


def _discard(staging: Path) -> None:
    shutil.rmtree(staging, ignore_errors=True)
    with suppress(OSError):
        staging.parent.rmdir()


def _entries(folder: Path) -> list[Path]:
    """List a folder, unless it is a symbolic link: the folder may be an untrusted download."""
    try:
        return [] if folder.is_symlink() else list(folder.iterdir())
    except OSError:
        return []


def _owner() -> str:
    return f"{platform.node()}@".replace(".", "_")


def _abandoned(staging: Path) -> bool:
    """Whether the process that made this staging folder ran on this machine and has ended.

    Only POSIX is checked, since on Windows `os.kill` would disturb a live process.
    """
    process = staging.name.removeprefix(_owner()).partition("-")[0]
    if os.name != "posix" or staging.suffix or not staging.name.startswith(_owner()):
        return False
    try:
        os.kill(int(process), 0)
    except (OSError, OverflowError, ValueError) as error:
        return isinstance(error, ProcessLookupError)
    return False
