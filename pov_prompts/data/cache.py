"""Decoded frames kept in memory from one epoch to the next."""

import math
import mmap
import os
import shutil
import weakref
from contextlib import suppress
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import numpy as np

_HEADER = 8 * 6


class DecodedFrames(NamedTuple):
    """Frames `[N, H, W, 3]` of a row, their timestamps `[N]`, and the row's start and end."""

    frames: np.ndarray
    timestamps: np.ndarray
    span: tuple[float, float]


class FrameCache:
    """An equal slot for each row, in memory that loader workers share with their parent.

    Frames that one worker decodes serve all workers in later epochs, and no lock is needed. Memory
    is taken only as slots fill. A pickled copy, such as a spawned worker's, shares the slots while
    the original exists, and otherwise caches nothing.
    """

    def __init__(self, num_rows: int = 0, num_bytes: int = 0) -> None:
        self._rows = max(num_rows, 1)
        self._slot = num_bytes // self._rows // 8 * 8
        self._memory: Any = mmap.mmap(-1, max(self._slot * self._rows, 1))
        self._named: SharedMemory | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._named is None:
            with suppress(OSError, ValueError):
                self._move_to_named_memory()
        return FrameCache, (), self._named and (self._slot, self._named.name)

    def __deepcopy__(self, memo: object) -> FrameCache:
        # Empty, as the copy's rows may differ.
        return FrameCache(self._rows, self._slot * self._rows)

    def __setstate__(self, state: tuple[int, str]) -> None:
        with suppress(OSError):
            self._named = SharedMemory(state[1])
            self._slot, self._memory = state[0], self._named.buf

    def _move_to_named_memory(self) -> None:
        """Replace the cache with empty named shared memory, which spawned workers can open.

        Containers often have a small `/dev/shm`, so the slots may shrink.
        """
        slot = self._slot
        with suppress(FileNotFoundError):
            slot = min(slot, shutil.disk_usage("/dev/shm").free // 4 // self._rows // 8 * 8)
        self._named = SharedMemory(create=True, size=slot * self._rows)
        self._slot, self._memory = slot, self._named.buf
        weakref.finalize(self, _remove, self._named, os.getpid())

    def capacity(self, size: tuple[int, ...]) -> int:
        """How many frames of this height and width fit in a slot."""
        return max(0, self._slot - _HEADER) // (8 + 3 * math.prod(size))

    def get(self, index: int, version: int) -> DecodedFrames | None:
        """The row's frames, if they were decoded from this version of its file."""
        if self._slot < _HEADER:
            return None
        numbers, span = self._header(index)
        if not numbers[1] or numbers[0] != version:
            return None
        return DecodedFrames(*self._arrays(index, *numbers[1:].tolist()), tuple(span.tolist()))

    def put(self, index: int, version: int, segment: DecodedFrames) -> None:
        """Keep the row's frames, if they fit."""
        count, height, width, _ = segment.frames.shape
        if count > self.capacity((height, width)):
            return
        numbers, span = self._header(index)
        frames, timestamps = self._arrays(index, count, height, width)
        numbers[1] = 0  # The count marks a slot as whole, so it is written last.
        frames[:], timestamps[:], span[:] = segment
        numbers[[0, 2, 3]] = version, height, width
        numbers[1] = count

    def _header(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Version, frame count, height and width; then start and end."""
        header = np.ndarray(6, np.int64, self._memory, index * self._slot)
        return header[:4], header[4:].view(np.float64)

    def _arrays(self, index: int, count: int, *size: int) -> tuple[np.ndarray, np.ndarray]:
        offset = index * self._slot + _HEADER
        frames = np.ndarray((count, *size, 3), np.uint8, self._memory, offset + 8 * count)
        return frames, np.ndarray(count, np.float64, self._memory, offset)


def _remove(memory: SharedMemory, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker inherits the finalizer.
        with suppress(FileNotFoundError):
            memory.unlink()
