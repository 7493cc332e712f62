"""Traces: signals of loudness or motion for synchronising, as `[C, T]` at `RATE` samples a second.

Loudness and amounts of motion differ from camera to camera, but they rise and fall together.
"""

from collections.abc import Sequence

import numpy as np

RATE = 25

LOOP = 0.75
"""Footage with a higher autocorrelation than this is a loop, and would match at every repeat."""

_ENVELOPE_HERTZ = 1.0


def blurred(signal: np.ndarray, seconds: float) -> np.ndarray:
    """Smooth `[T]` with a Gaussian of this deviation."""
    reach = int(3 * seconds * RATE) + 1
    kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) / (seconds * RATE)) ** 2)
    return np.convolve(np.pad(signal, reach, "reflect"), kernel / kernel.sum(), "valid")


def trace(levels: np.ndarray, scales: Sequence[float], memory: float) -> np.ndarray:
    """Band-pass filter `levels: [C, T]`, with a band for each of the rising time `scales`.

    Each band is divided by its local amplitude over about `memory` seconds, so that one jolt does
    not outweigh a quiet minute. A loop, or less than a second of footage, gives an empty trace.
    """
    if levels.shape[1] < RATE:
        return np.zeros((len(levels) * len(scales), 0), np.float32)
    bands = []
    for level in levels:
        for band in -np.diff([level, *(blurred(level, scale) for scale in scales)], axis=0):
            power = blurred(band**2, memory) + 0.3 * np.mean(band**2)
            bands.append(0 * band if power.max() < 1e-12 else band / np.sqrt(power))
    if _likeness_to_itself(bands) > LOOP:
        return np.zeros((len(bands), 0), np.float32)
    return np.array([_without_rhythm(band) for band in bands], np.float32)


def _likeness_to_itself(bands: Sequence[np.ndarray]) -> float:
    """The highest correlation with itself, shifted by from one second to half of its length."""
    length = len(bands[0])
    size = fast_length(2 * length)
    power = sum(np.abs(np.fft.rfft(band, size)) ** 2 for band in bands)
    means = np.fft.irfft(power, size)[: length // 2 + 1] / (length - np.arange(length // 2 + 1))
    return float(means[RATE:].max(initial=0) / (means[0] or 1))


def _without_rhythm(signal: np.ndarray) -> np.ndarray:
    """Cut the spectrum's peaks down to the level around them.

    Keyframes, flickering lamps and converted frame rates all beat steadily, and a steady beat
    matches at many offsets, in unrelated videos too.
    """
    length = fast_length(2 * len(signal))
    spectrum = np.fft.rfft(signal, length)
    size, bins = np.abs(spectrum) + 1e-9, np.arange(len(spectrum))
    groups = (bins * RATE / length / _ENVELOPE_HERTZ).astype(int)
    counts = np.bincount(groups)
    centres, means = np.bincount(groups, bins) / counts, np.bincount(groups, np.log(size)) / counts
    envelope = np.exp(np.interp(bins, centres, means))
    return np.fft.irfft(spectrum * np.minimum(1, envelope / size), length)[: len(signal)]


def fast_length(least: int) -> int:
    """A length from `least` up, with small factors only, for Fourier transforms."""
    return min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 9, 15))
