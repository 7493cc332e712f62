"""Shielding code that works on the CPU from `torch.set_default_device`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """In this block or decorated function, a tensor that names no device is made on the CPU.

    Use it around code that mixes tensors with NumPy or seeds the CPU's generator, and not around a
    user's model, which may rely on the default.
    """
    with nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
        yield
