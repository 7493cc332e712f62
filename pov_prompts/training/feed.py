"""Batches from a data set, read in this process or in workers."""

import math
import pickle
import shutil
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, Dataset, default_collate

from pov_prompts._utils.errors import InputError
from pov_prompts.training.runtime import Runtime

_PREFETCH = 2

Key = tuple[int, int]
"""An item's index, and the seed to read it under."""


class Items(Protocol):
    """Anything with a length and an item at each index, such as a list or a data set."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclass
class _Reader(Dataset):
    """Reads whole batches.

    Errors are returned, not raised, since a worker would add a traceback to their messages.

    Attributes:
        room: The bytes of shared memory that a batch may take. A larger one is returned as its
            pickled items, which reach the parent through a pipe.
    """

    items: Items
    collate: Callable[[list[Any]], Any]
    room: float

    def __getitem__(self, keys: Sequence[Key]) -> tuple[Any, list[str]]:
        read, errors = [], []
        for index, seed in keys:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                try:
                    read.append(self.items[index])
                except InputError as error:
                    errors.append(str(error))
        if sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(read)) > self.room:
            # Copies, since pickling a slice of a tensor would send all of that tensor.
            return pickle.dumps(tree_map_only(Tensor, Tensor.clone, read)), errors
        return self.collate(read) if read else None, errors


def _room_for_a_batch(workers: int) -> float:
    """The bytes that one batch may take: half the free shared memory, split among those queued.

    A container has only 64 MB of it by default.
    """
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError:  # Only Linux keeps it there.
        return math.inf
    return free / 2 / (_PREFETCH * workers + 2) if workers else math.inf


def _is_on_a_device(items: Items) -> bool:
    with torch.random.fork_rng(devices=[]), suppress(InputError):
        return any(isinstance(x, Tensor) and not x.is_cpu for x in tree_leaves(items[0]))
    return False


def shares_of[T](items: Sequence[T], count: int) -> list[Sequence[T]]:
    """`count` stretches of nearly equal length, the longer ones first."""
    size, extra = divmod(len(items), count)
    edges = (n * size + min(n, extra) for n in range(count + 1))
    return [items[start:end] for start, end in pairwise(edges)]


def feed(
    items: Items,
    batches: Iterable[Sequence[Key]],
    runtime: Runtime,
    *,
    collate: Callable[[list[Any]], Any] | None = None,
    skip_bad: bool = False,
    any_order: bool = False,
) -> Generator[Any]:
    """Yield each batch, on the device that its items are on.

    Args:
        skip_bad: Leave out an item that cannot be read. Otherwise it is an error.
        any_order: Give each worker one stretch of the batches, so that it decodes only its own
            part of a long video. The batches then come in another order.
    """
    workers, collate = runtime.workers, collate or default_collate
    if isinstance(batches, Sequence):  # A worker gains nothing on one batch, and is slow to start.
        workers = min(workers, len(batches) // 2)
    if workers and _is_on_a_device(items):  # A worker cannot use its parent's device.
        workers = 0
    if workers and any_order:  # Workers are handed batches in turn.
        batches = [b for turn in zip_longest(*shares_of(list(batches), workers)) for b in turn if b]
    loader = DataLoader(
        _Reader(items, collate, _room_for_a_batch(workers * runtime.world)),
        batch_size=None,
        sampler=batches,
        num_workers=workers,
        prefetch_factor=_PREFETCH if workers else None,
        generator=torch.Generator(),  # Or the loader would draw from the global one.
    )
    # That generator and forked workers both need the CPU as the default device.
    with torch.device("cpu"):
        started = iter(loader)
    for batch, errors in started:
        if errors and not skip_bad:
            raise InputError(errors[0])
        if batch is not None:
            yield collate(pickle.loads(batch)) if isinstance(batch, bytes) else batch
