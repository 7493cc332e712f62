"""Stopping an untrusted config from allocating a model far larger than its weights file."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from pov_prompts._utils.errors import InputError

SLACK = 50_000_000
"""Extra weights allowed, since the head and position embeddings are resized only later."""


@contextmanager
def weights_for(stored: int) -> Iterator[None]:
    """Raise once this thread has allocated far more weights than `stored`, before initialising."""
    thread, made = threading.get_ident(), {}

    def count(module: nn.Module, name: str, parameter: Tensor) -> None:
        if threading.get_ident() == thread and not parameter.is_meta:
            made[id(module), name] = parameter.numel()
            if sum(made.values()) > 2 * stored + SLACK:
                raise InputError("The config describes a larger backbone than its file holds.")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield
