"""Writing results whole or not at all, and never over an earlier one unasked."""

import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from pov_prompts.errors import InputError

PathLike = str | os.PathLike[str]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from error


def refuse_existing(*paths: Path, overwrite: bool = False) -> None:
    """Raise if writing to one of `paths` would replace something."""
    for path in paths:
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

    They move in the order given, so put last the file that marks the result as complete. Those of
    `names` that were not written are removed from `folder`. Its other files are left alone.
    """
    folder = Path(folder)
    refuse_existing(*(folder / name for name in names), overwrite=overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as temporary:
        staging = Path(temporary)
        try:
            yield staging
        except SafetensorError as error:  # What safetensors makes of a full disk.
            raise OSError(f"Could not write to {folder}: {error}") from error
        written = [name for name in names if (staging / name).exists()]
        # safetensors makes files that only their owner can read. The umask should decide.
        (usual := staging / ".usual").touch()
        for name in written:
            shutil.copymode(usual, staging / name)
            with (staging / name).open("rb+") as file:
                os.fsync(file)
        for name in written:
            (staging / name).replace(folder / name)
        for name in set(names).difference(written):
            (folder / name).unlink(missing_ok=True)
