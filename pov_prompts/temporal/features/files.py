"""The files that hold clip features: `.npy`, `.npz` and safetensors."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.files import PathLike, new_file

FORMAT_VERSION = 1
SUFFIXES = (".npy", ".npz", ".safetensors")
MAX_UNPACKED_BYTES = 2**32

# What a damaged file can raise. numpy passes on any error from unzipping it, parsing its header or
# allocating the size that it claims.
DAMAGE = (
    *(EOFError, MemoryError, OSError, OverflowError, RuntimeError, TypeError, ValueError),
    *(SafetensorError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def read_notes(path: Path) -> dict[str, str]:
    """The metadata that `write_features` stored in a file. Empty for any other file."""
    try:
        with safe_open(path, "np") as file:
            notes = file.metadata() or {}
            return notes if "pov_prompts_features" in notes else {}
    except DAMAGE:
        return {}


def read_arrays(path: Path) -> dict[str, NDArray]:
    """A file's arrays by name, mapped from the disk where they can be. It may raise `DAMAGE`."""
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get("pov_prompts_features", str(FORMAT_VERSION))
            if version != str(FORMAT_VERSION):
                raise InputError(f"Its format, {version}, needs a newer pov-prompts.")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return {
            k: (v.float() if v.dtype == torch.bfloat16 else v).numpy() for k, v in tensors.items()
        }
    if suffix not in SUFFIXES:
        raise InputError(f"Features are read from {listed(SUFFIXES)} files.")
    with path.open("rb") as stream:  # Given a path, numpy leaves a damaged archive open.
        is_archive = stream.peek(2).startswith(b"PK")
        content = np.load(stream if is_archive else path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {"features": content}
        if sum(member.file_size for member in content.zip.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError("It unpacks to more than 4 GiB. Save it as .npy, which has no limit.")
        wanted = {"features", "times", "duration"} if "features" in content else set(content)
        return {name: np.asarray(content[name]) for name in content if name in wanted}


def write_features(
    path: PathLike,
    batches: Iterable[tuple[ArrayLike, ArrayLike]],
    *,
    duration: float | None = None,
    notes: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> None:
    """Save batches of `(times: [B], values: [B, C])` as safetensors, with one batch in memory."""
    with new_file(path, overwrite=overwrite) as temporary:
        spools = {name: temporary.with_name(f".{name}") for name in ("times", "features")}
        with spools["times"].open("wb") as time_file, spools["features"].open("wb") as value_file:
            for times, values in batches:
                time_file.write(np.asarray(times, dtype=np.float64).tobytes())
                value_file.write(np.asarray(values, dtype=np.float32).tobytes())
        centres = np.fromfile(spools["times"])
        rows = np.memmap(spools["features"], np.float32, "r").reshape(len(centres), -1)
        arrays: dict[str, NDArray] = {"times": centres, "features": rows}
        if duration is not None:
            arrays["duration"] = np.array([duration])
        save_file(arrays, temporary, {**(notes or {}), "pov_prompts_features": str(FORMAT_VERSION)})
