"""Building a model that a stranger's config describes, without outgrowing their file."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from pov_prompts._utils.errors import InputError

SLACK = 50_000_000
"""Weights that a model may have before its head and position tables are fitted to the file's."""


@contextmanager
def weights_for(stored: int) -> Iterator[None]:
    """Raise once this thread has made far more weights than `stored`, before it fills them."""
    thread, made = threading.get_ident(), {}

    def count(module: nn.Module, name: str, parameter: Tensor) -> None:
        if threading.get_ident() == thread and not parameter.is_meta:
            made[id(module), name] = parameter.numel()
            if sum(made.values()) > 2 * stored + SLACK:
                raise InputError("The config describes a larger backbone than its file holds.")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield
