"""Safetensors files, checked on the way in and out, and batches of nested tensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pov_prompts._utils.errors import InputError, brief

_NUMBER_TYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)


def read_tensors(path: Path, *, allow_empty: bool = False) -> dict[str, Tensor]:
    try:
        tensors = load_file(path)
    except (RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a whole safetensors file: {brief(error)}") from error
    _check_values(tensors, f"{path} cannot be loaded", allow_empty)
    return tensors


def write_tensors(tensors: Mapping[str, Tensor], path: Path, *, allow_empty: bool = False) -> None:
    _check_values(tensors, "Nothing was saved", allow_empty)
    save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, path)


def _check_values(tensors: Mapping[str, Tensor], problem: str, allow_empty: bool) -> None:
    if not tensors:
        raise InputError(f"{problem}: there are no tensors.")
    for name, tensor in tensors.items():
        if tensor.numel() == 0 and not allow_empty:
            raise InputError(f"{problem}: {name} is empty. If it is sharded, gather it first.")
        if tensor.dtype not in _NUMBER_TYPES:
            raise InputError(f"{problem}: {name} is of {tensor.dtype}, which is not supported.")
        if not tensor.float().isfinite().all():
            raise InputError(f"{problem}: {name} has values that are not finite.")


def batch_size(inputs: Any) -> int:
    """The length of the first tensor in `inputs`, which may be nested in lists and dicts."""
    pending = [inputs]
    while pending:
        part = pending.pop(0)
        if isinstance(part, Tensor) and part.ndim:
            return part.shape[0]
        if isinstance(part, Mapping | list | tuple):
            pending[:0] = part.values() if isinstance(part, Mapping) else part
    raise InputError(f"The input must hold a batch of tensors, not just {type(inputs).__name__}.")
