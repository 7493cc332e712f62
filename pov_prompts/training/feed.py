"""Batches from a data set, read in this process or in workers."""

from collections.abc import Callable, Generator, Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from pov_prompts._utils.errors import InputError
from pov_prompts.training.runtime import Runtime

Key = tuple[int, int]
"""An item's index, and the seed to read it under."""


class Items(Protocol):
    """Anything with a length and an item at each index, such as a list or a data set."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclass
class _Reader(Dataset):
    """Reads whole batches. Errors are handed back as values, or a worker would add a traceback."""

    items: Items
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, keys: Sequence[Key]) -> tuple[Any, list[str]]:
        read, errors = [], []
        for index, seed in keys:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                try:
                    read.append(self.items[index])
                except InputError as error:
                    errors.append(str(error))
        return self.collate(read) if read else None, errors


def feed(
    items: Items,
    batches: Iterable[Sequence[Key]],
    runtime: Runtime,
    *,
    collate: Callable[[list[Any]], Any] | None = None,
    skip_bad: bool = False,
) -> Generator[Any, None, None]:
    """Yield each batch on the device. An item that cannot be read is an error, or left out."""
    # A worker gains nothing on a single batch, and takes seconds to spawn.
    most = len(batches) // 2 if isinstance(batches, Sized) else runtime.workers
    loader = DataLoader(
        _Reader(items, collate or default_collate),
        batch_size=None,
        sampler=batches,
        num_workers=min(runtime.workers, most),
        generator=torch.Generator(),  # Or the loader would draw from the global one.
        pin_memory=runtime.device.type == "cuda",
    )
    for batch, errors in loader:
        if errors and not skip_bad:
            raise InputError(errors[0])
        if batch is not None:
            yield runtime.to_device(batch)
