"""A video's clip features, with the time of each."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from pov_prompts._utils.errors import InputError, brief, listed
from pov_prompts._utils.files import PathLike
from pov_prompts.temporal.features.files import DAMAGE, read_arrays, read_notes

MAX_HOURS = 100
MAX_RATE = 10_000
MAX_NUMBERS = 2**30
MAX_NODES_A_ROW = 10_000
BLOCK = 2**22  # numbers converted at a time


@np.errstate(over="ignore")
def _tensor(values: NDArray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))


@dataclass(frozen=True)
class Features:
    """Rows `values: [T, C]`, centred on `times: [T]`, of a video that runs from `start` to `end`.

    Build one with `Features.of` or `Features.load`, which check their input.

    Attributes:
        name: The file, for messages.
        extractor: A hash of the backbone that made the rows, if the file says.
        window: The length in seconds of the clip that each row was extracted from, if the file
            says.
    """

    values: NDArray
    times: NDArray
    start: float
    end: float
    name: str | None = None
    extractor: str | None = None
    window: float | None = None

    @classmethod
    def of(
        cls, values: ArrayLike, *, rate: float | None = None, times: ArrayLike | None = None
    ) -> Features:
        """Wrap `values: [T, C]`, given `rate` in rows a second or each row's centre in `times`."""
        values = np.asarray(values)
        if values.ndim != 2 or not values.size or values.dtype.kind not in "fiub":
            raise InputError(
                f"Expected numbers of shape [time, channels], but got {values.dtype} "
                f"{list(values.shape)}."
            )
        if rate is not None:
            if not 0 < rate <= MAX_RATE:
                raise InputError(f"The rate must be above 0 and at most {MAX_RATE:,}, not {rate}.")
            times, half = (np.arange(len(values)) + 0.5) / rate, 0.5 / rate
        elif times is None:
            raise InputError("The features have no times. Give their rows a second with --rate.")
        else:
            times = np.asarray(times, dtype=float)
            if times.shape != (len(values),) or not (np.diff(times, prepend=-1e-9) > 0).all():
                raise InputError(
                    f"Expected {len(values)} rising times of 0 or more, one for each row."
                )
            half = np.median(np.diff(times)) / 2 if len(times) > 1 else max(times[0], 0.5)
            if half < 1e-9:
                raise InputError("The rows are under 2 nanoseconds apart. Give times in seconds.")
        end = round(float(times[-1] + half), 9)
        if end > 3600 * MAX_HOURS:
            raise InputError(
                f"The features last {end / 3600:.0f} hours, and the limit is {MAX_HOURS}. "
                "Are the times in seconds, and the rate in rows a second?"
            )
        step = max(1, BLOCK // values.shape[1])
        for first in range(0, len(values), step):
            if not (finite := _tensor(values[first : first + step]).isfinite().all(1)).all():
                row = first + finite.numpy().argmin()
                raise InputError(f"Row {row} (from 0) holds NaN or infinity.")
        return cls(values, times, max(0.0, round(float(times[0] - half), 9)), end)

    @classmethod
    def load(cls, path: PathLike, *, rate: float | None = None) -> Features:
        """Read `.npy`, `.npz` or safetensors. `rate` is for files that hold no `times` array."""
        try:
            arrays = read_arrays(Path(path))
            matrices = [name for name, array in arrays.items() if array.ndim == 2]
            names = ["features"] if "features" in arrays else matrices
            if len(names) != 1:
                raise InputError(
                    "Expected one [time, channels] array, or one named 'features', but found "
                    f"{listed(arrays)}."
                )
            times = arrays.get("times")
            features = cls.of(arrays[names[0]], rate=rate if times is None else None, times=times)
            if "duration" in arrays:
                end = max(features.end, float(arrays["duration"].item()))
                features = replace(features, start=0.0, end=min(end, 3600.0 * MAX_HOURS))
            notes = read_notes(Path(path))
            window = float(notes["window"]) if "window" in notes else None
            extractor = notes.get("extractor", "")[:64] or None
            return replace(features, name=str(path), extractor=extractor, window=window)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except DAMAGE as error:
            raise InputError(f"{path} cannot be read as features: {brief(error)}") from error

    @property
    def spacing(self) -> float:
        """The usual time from one row to the next."""
        gaps = np.diff(self.times)
        return float(np.median(gaps)) if len(gaps) else self.end - self.start

    @property
    def edges(self) -> NDArray:
        """Where each row starts, and the last one ends: `[T + 1]`."""
        return np.r_[self.start, (self.times[1:] + self.times[:-1]) / 2, self.end]

    def rows(self, index: slice | NDArray = np.s_[:]) -> Tensor:
        """A copy of some rows, in float32."""
        return _tensor(self.values[index])

    def between(self, start: float, end: float) -> Features:
        """A stretch of the video, timed from 0: the rows centred in it, or else the nearest one."""
        rows = slice(*self.times.searchsorted([start, end]))
        times = self.times[rows] - start
        if not len(times):
            nearest = self.edges[1:-1].searchsorted((start + end) / 2)
            rows, times = slice(nearest, nearest + 1), np.array([(end - start) / 2])
        return replace(self, values=self.values[rows], times=times, start=0.0, end=end - start)

    def count(self, seconds: float) -> int:
        """How many stretches of `seconds` it takes to reach the end from time 0."""
        return max(1, math.ceil(self.end / seconds - 1e-6))

    def resampled(self, seconds: float, count: int, start: float = 0.0) -> Tensor:
        """Average the rows into `count` bins of `seconds`. An empty bin takes the nearest row."""
        if count * self.values.shape[1] > MAX_NUMBERS:
            raise InputError(f"{count} nodes of these features take over 4 GiB. Split the video.")
        if count > MAX_NODES_A_ROW * len(self.times) and count * self.values.shape[1] > BLOCK:
            raise InputError(
                f"{len(self.times)} rows are too few for {self.end:g} s. Are the times in seconds, "
                "and the rate in rows a second?"
            )
        bins = torch.from_numpy((self.times - start) / seconds + 1e-6).long().clamp(max=count - 1)
        sums = torch.zeros(count, self.values.shape[1])
        step = max(1, BLOCK // self.values.shape[1])
        for first in range(0, len(bins), step):
            block = slice(first, first + step)
            sums.index_add_(0, bins[block], self.rows(block))
        sizes = bins.bincount(minlength=count)
        empty = np.flatnonzero(sizes.numpy() == 0)
        nearest = self.edges[1:-1].searchsorted(start + (empty + 0.5) * seconds)
        sums[torch.from_numpy(empty)] = self.rows(nearest)
        return sums.div_(sizes.clamp(min=1)[:, None])
