"""Sending an adapter folder to the Hub."""

import filecmp
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import new_files
from pov_prompts._utils.hub import Source, upload
from pov_prompts.adapters.card import Scores
from pov_prompts.adapters.folder import BACKBONE, CARD, CONFIG, TENSORS, Adapter


def push_folder(
    folder: Path,
    repo_id: str,
    *,
    scores: Scores | None = None,
    base: str | None = None,
    token: str | bool | None = None,
    **options: Any,
) -> str:
    """Upload the adapter in `folder` with a new card, and none of the folder's other files.

    Args:
        base: A repository that holds the same backbone, to name in place of a second upload.
        **options: `private`, `revision` and `subfolder`.
    """
    adapter = Adapter.read(Source(str(folder.absolute())))
    config = adapter.config
    if base is not None:
        source = Source(base, token=token, remote=True)
        if config.base is None or config.base.weights is not None:
            raise InputError("This adapter has no backbone of its own, so it needs no other base.")
        if not filecmp.cmp(source.file(BACKBONE), folder / BACKBONE, shallow=False):
            raise InputError(
                f"{base} holds another backbone than the one this adapter was made on."
            )
        config.base = replace(config.base, weights=base, revision=source.revision)
    with tempfile.TemporaryDirectory() as temporary:
        where = [f"{key}={options[key]!r}" for key in ("revision", "subfolder") if options.get(key)]
        with new_files(temporary, (TENSORS, CARD, CONFIG)) as staging:
            adapter.write(staging, scores, ", ".join([repr(repo_id), *where]))
        files = [Path(temporary, name) for name in (TENSORS, CARD, CONFIG)]
        if config.base is not None and config.base.weights is None:
            files.append(folder / BACKBONE)
        return upload(files, repo_id, token=token, **options)
